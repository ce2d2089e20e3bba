# Sourced by scripts/run and scripts/test. Sets $root and $venv, and defines `prepare`.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${ASCENDJAX_VENV:-$root/.venv}

find_python() {
  local candidate
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.11 python3.12 python3.13 python3.14 python; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "ascendjax needs Python 3.11 or later. Install it, or name it in \$PYTHON." >&2
  return 1
}

# prepare [EXTRA]: creates .venv and installs the project. It does nothing if pyproject.toml has
# not changed since the last installation.
prepare() {
  local python
  local stamp=$venv/installed${1:+-$1}.toml
  cmp -s "$root/pyproject.toml" "$stamp" && return
  echo "Installing into $venv ..." >&2
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv "$venv" >&2
  fi
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -e "$root${1:+[$1]}" >&2
  cp "$root/pyproject.toml" "$stamp"
}
