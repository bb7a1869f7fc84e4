#!/bin/sh
# find-python.sh PROGRAM ARGUMENTS...: run the image's Python, preferring one with torch, on ARGUMENTS.
sibling_python=${1%/*}/python
shift
for module in torch json; do
  for python in "$sibling_python" python python3 /opt/conda/bin/python /opt/venv/bin/python .venv/bin/python; do
    if "$python" -c "import sys, importlib.util as u; sys.exit(sys.version_info < (3, 10) or not u.find_spec('$module'))" 2>/dev/null; then
      exec "$python" "$@"
    fi
  done
done
echo 'rackline: found no Python 3.10 or later in this image; put one on its PATH,' \
  'or remove `command` to run without the runtime' >&2
exit 127
