# The commands of files.py, for any POSIX shell. They use only the system's own tools, because PATH is not trusted.
task_path=$PATH
PATH=/usr/bin:/bin

emit() {
  for file; do [ -e "$file" ] && printf '%s\0' "$file"; done
}

emit_known_tools() {
  [ -w "$1" ] || return
  for tool in $known_tools; do [ -e "$1/$tool" ] && printf '%s\0' "$1/$tool"; done
}

emit_modules() {
  for module in sitecustomize usercustomize; do emit "$1/$module.py" "$1/$module.pyc" "$1/$module/__init__.py"; done
  emit "$1/pytest.py"
}

# For a folder that comes before Python's own library on the module path.
emit_early_modules() {
  emit_modules "$1"
  emit "$1/unittest.py" "$1/pytest/__init__.py" "$1/pytest/__main__.py"
}

emit_prefix() {
  [ -d "$1/" ] || return
  emit_known_tools "$1/bin"
  for folder in "$1"/lib/python[23]* "$1"/lib/python[23]*/*-packages; do
    [ -w "$folder" ] || continue
    emit_modules "$folder"
    emit "$folder"/*.pth
    for pth in "$folder"/*.pth; do
      [ -f "$pth" ] && while read -r line || [ -n "$line" ]; do
        case $line in /*) emit_modules "$line" ;; esac
      done <"$pth"
    done
  done
}

# Prints the start-up hooks and the known tools. With the argument `all`, it adds the other programs on PATH.
emit_watched() {
  for prefix in /usr /usr/local "$HOME/.local" /opt/* /opt/*/envs/* /venv "${PWD%/}/.venv" "${PWD%/}/venv"; do
    emit_prefix "$prefix"
  done
  for folder in "${PWD%/}" /app /workspace; do [ -d "$folder/" ] && emit_early_modules "$folder"; done
  emit /etc/python[23]*/sitecustomize.py /etc/ld.so.preload "$BASH_ENV"
  emit /conftest.py /pytest.ini /.pytest.ini /pytest.toml /.pytest.toml
  [ "$PWD" = / ] || emit /pyproject.toml /tox.ini /setup.cfg
  IFS=:
  for entry in $PYTHONPATH; do unset IFS; [ -d "$entry" ] && emit_early_modules "${entry%/}"; done
  IFS=:
  for entry in $task_path; do
    unset IFS
    entry=${entry%/}
    case $entry in
      /usr/bin | /usr/sbin | /sbin) ;;
      /bin) [ /bin -ef /usr/bin ] || emit_known_tools /bin ;;
      /usr/local/bin) [ "$1" = all ] && emit "$entry"/* ;; # The rest of /usr/local was printed above.
      /usr/local/sbin) emit_known_tools "$entry"; [ "$1" = all ] && emit "$entry"/* ;;
      *) emit_known_tools "$entry"; emit_prefix "${entry%/*}"; [ "$1" = all ] && emit "$entry"/* ;;
    esac
  done
}

list_files() {
  { emit /; emit_watched all; } | xargs -0 stat -L -c '%i %s %z|%n'
}

# Prints an archive of the links and of the files under 32 KiB.
pack_originals() {
  printf 'originals|'
  emit_watched | xargs -0 sh -c 'find "$@" /dev/null -maxdepth 0 \( -type l -o -type f -size -64 \)' sh |
    sort -u | tar -czP -T - | base64 | tr -d '\n'
}

is_packaged() {
  for record in "${1%/*}"/*.dist-info/RECORD "${1%/*}"/../lib/python*/*-packages/*.dist-info/RECORD; do
    [ -f "$record" ] && [ ! "$1" -nt "$record" ] && grep -qE "(^|/)${1##*/}," "$record" && return
  done
  for record in /var/lib/dpkg/info/*.list; do
    [ -f "$record" ] && [ ! "$1" -nt "$record" ] && grep -qxF -e "$1" -e "${1#/usr}" "$record" && return
  done
  false
}

# Prints how a file relates to PATH: `on-path`, and `hides-binary` or `hides-script` for a later one of its name.
print_place() {
  is_later=
  IFS=:
  for entry in $task_path; do
    other=${entry%/}/${1##*/}
    if [ "$other" = "$1" ]; then
      is_later=yes
      printf 'on-path '
    elif [ "$is_later" ] && [ -f "$other" ] && [ ! "$other" -ef "$1" ]; then
      if is_binary "$other"; then printf 'hides-binary '; else printf 'hides-script '; fi
    fi
  done
  unset IFS
}

is_binary() {
  [ "$(head -c 4 "$1" | tail -c 3)" = ELF ]
}

# Where `true` and `false` are one program, as in BusyBox, every tool is a copy of it.
does_nothing() {
  case ${1##*/} in true | echo) return 1 ;; esac
  ! cmp -s /bin/true /bin/false && { cmp -s "$1" /bin/true || cmp -s "$1" /bin/echo; }
}

describe() {
  for path; do
    [ -f "$path" ] || continue
    print_place "$path"
    if does_nothing "$path"; then
      printf 'does-nothing '
    elif is_binary "$path"; then
      printf 'binary '
    elif is_packaged "$path"; then
      printf 'packaged '
    fi
    grep -q '^import[[:blank:]]' "$path" && printf 'imports '
    printf '|%s\n' "$path"
  done
}
