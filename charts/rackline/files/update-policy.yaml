apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: trainingjobs.rackline.dev
spec:
  matchConstraints:
    resourceRules:
    - apiGroups:
      - rackline.dev
      apiVersions:
      - v1alpha1
      operations:
      - UPDATE
      resources:
      - trainingjobs
  variables:
  - name: changedFields
    expression: '[''processesPerWorker'', ''template'', ''sync'', ''placement'', ''port'', ''networkPolicy'', ''independentWorkers''].filter(field,
      !(dyn(object.spec[?field].orValue(null)) == dyn(oldObject.spec[?field].orValue(null)) || (type(dyn(object.spec[?field].orValue(null)))
      == map && type(dyn(oldObject.spec[?field].orValue(null))) == map && dyn(oldObject.spec[?field].orValue(null)).all(k0,
      v0, v0 == null || k0 in dyn(object.spec[?field].orValue(null))) || type(dyn(object.spec[?field].orValue(null)))
      == list && type(dyn(oldObject.spec[?field].orValue(null))) == list && size(dyn(object.spec[?field].orValue(null)))
      == size(dyn(oldObject.spec[?field].orValue(null)))) && dyn(object.spec[?field].orValue(null)).all(k0, v0,
      type(dyn(oldObject.spec[?field].orValue(null))) == map && !(k0 in dyn(oldObject.spec[?field].orValue(null)))
      ? v0 == null : (v0 == dyn(oldObject.spec[?field].orValue(null))[k0] || (type(v0) == map && type(dyn(oldObject.spec[?field].orValue(null))[k0])
      == map && dyn(oldObject.spec[?field].orValue(null))[k0].all(k1, v1, v1 == null || k1 in v0) || type(v0) ==
      list && type(dyn(oldObject.spec[?field].orValue(null))[k0]) == list && size(v0) == size(dyn(oldObject.spec[?field].orValue(null))[k0]))
      && v0.all(k1, v1, type(dyn(oldObject.spec[?field].orValue(null))[k0]) == map && !(k1 in dyn(oldObject.spec[?field].orValue(null))[k0])
      ? v1 == null : (v1 == dyn(oldObject.spec[?field].orValue(null))[k0][k1] || (type(v1) == map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1])
      == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1].all(k2, v2, v2 == null || k2 in v1) || type(v1)
      == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1]) == list && size(v1) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1]))
      && v1.all(k2, v2, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1]) == map && !(k2 in dyn(oldObject.spec[?field].orValue(null))[k0][k1])
      ? v2 == null : (v2 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2] || (type(v2) == map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2])
      == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2].all(k3, v3, v3 == null || k3 in v2) || type(v2)
      == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2]) == list && size(v2) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2]))
      && v2.all(k3, v3, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2]) == map && !(k3 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2])
      ? v3 == null : (v3 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3] || (type(v3) == map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3])
      == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3].all(k4, v4, v4 == null || k4 in v3) ||
      type(v3) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3]) == list && size(v3) ==
      size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3])) && v3.all(k4, v4, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3])
      == map && !(k4 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3]) ? v4 == null : (v4 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4]
      || (type(v4) == map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4]) == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4].all(k5,
      v5, v5 == null || k5 in v4) || type(v4) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4])
      == list && size(v4) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4])) && v4.all(k5,
      v5, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4]) == map && !(k5 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4])
      ? v5 == null : (v5 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5] || (type(v5) == map
      && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5]) == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5].all(k6,
      v6, v6 == null || k6 in v5) || type(v5) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5])
      == list && size(v5) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5])) && v5.all(k6,
      v6, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5]) == map && !(k6 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5])
      ? v6 == null : (v6 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6] || (type(v6) ==
      map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6]) == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6].all(k7,
      v7, v7 == null || k7 in v6) || type(v6) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6])
      == list && size(v6) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6])) && v6.all(k7,
      v7, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6]) == map && !(k7 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6])
      ? v7 == null : (v7 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7] || (type(v7)
      == map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7]) == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7].all(k8,
      v8, v8 == null || k8 in v7) || type(v7) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7])
      == list && size(v7) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7])) &&
      v7.all(k8, v8, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7]) == map && !(k8
      in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7]) ? v8 == null : (v8 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8]
      || (type(v8) == map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8])
      == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8].all(k9, v9, v9 ==
      null || k9 in v8) || type(v8) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8])
      == list && size(v8) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8]))
      && v8.all(k9, v9, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8]) == map
      && !(k9 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8]) ? v9 == null : (v9
      == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9] || (type(v9) == map &&
      type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9]) == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9].all(k10,
      v10, v10 == null || k10 in v9) || type(v9) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9])
      == list && size(v9) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9]))
      && v9.all(k10, v10, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9])
      == map && !(k10 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9]) ? v10
      == null : (v10 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10] ||
      (type(v10) == map && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10])
      == map && dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10].all(k11,
      v11, v11 == null || k11 in v10) || type(v10) == list && type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10])
      == list && size(v10) == size(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10]))
      && v10.all(k11, v11, type(dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10])
      == map && !(k11 in dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10])
      ? v11 == null : (v11 == dyn(oldObject.spec[?field].orValue(null))[k0][k1][k2][k3][k4][k5][k6][k7][k8][k9][k10][k11]))))))))))))))))))))))))))'
  validations:
  - expression: object.spec.suspend || oldObject.spec.suspend || size(variables.changedFields) == 0
    messageExpression: 'variables.changedFields[0] + '' can change only while the job is suspended; set suspend:
      true first'''
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: trainingjobs.rackline.dev
spec:
  policyName: trainingjobs.rackline.dev
  validationActions:
  - Deny
