# The operator, the API, and the runtime that init containers copy into training pods. It has no torch.

# Any image with Python 3.15 and its venv module.
ARG BASE=python:3.15-slim
# An image with the same Python and C library as BASE, plus pip and a C compiler.
ARG BUILDER=python:3.15

FROM ${BUILDER} AS dependency-wheels
# pip compiles a dependency that has no wheel for this platform, so BASE needs no compiler. orjson needs Rust
# for that, which its build backend downloads if BUILDER has none.
COPY requirements.lock /
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels --requirement /requirements.lock

FROM ${BUILDER} AS rackline-wheel
COPY . /source
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM ${BASE}
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# The root file system is read-only at run time, so bytecode that is missing now would be compiled at every
# start. The official images ship the standard library without any.
RUN python3 -m compileall -q -x '/(test|tests|site-packages)/' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && python3 -m venv /opt/venv \
 && echo 'rackline:x:65532:65532::/nonexistent:/usr/sbin/nologin' >> /etc/passwd
COPY requirements.lock /opt/venv/
# The generated Kubernetes API classes are most of the source, and Rackline imports none of them.
RUN --mount=from=dependency-wheels,source=/wheels,target=/wheels \
    pip install --no-compile --no-deps --no-index --find-links /wheels --requirement /opt/venv/requirements.lock \
 && python3 -m compileall -q -x '/kubernetes/(aio/)?client/(api|models)/[a-z]' /opt/venv/lib
RUN --mount=from=rackline-wheel,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl && pip check
LABEL org.opencontainers.image.title=rackline org.opencontainers.image.licenses=Apache-2.0
ENV PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["rackline"]
CMD ["--help"]
