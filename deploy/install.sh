#!/bin/sh
# Installs or upgrades mailqueued on a Debian-like host with systemd. Safe to run again.
set -eu
umask 022

mailer_links='/usr/sbin/sendmail /usr/lib/sendmail /usr/bin/mailq /usr/bin/newaliases'

usage() {
    cat <<EOF
Usage: install.sh [--sendmail] [--sql-user USER]... [--python PATH] [--prefix DIR]

Installs mailqueued from this checkout: a service user, a virtual environment, a config
and systemd units. An existing config, secret or queue is kept.

  --sendmail        also link sendmail, mailq and newaliases, unless another mailer owns them
  --sql-user USER   let USER insert rows; USER can then read and change all queued mail
  --python PATH     build the environment with this Python, 3.15 or newer (python3.15, else python3)
  --prefix DIR      put every file, and the user accounts, under DIR and leave systemd alone
EOF
}

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

parse_arguments() {
    prefix='' python=$(command -v python3.15 || echo python3) sql_users='' be_mailer=''
    while [ $# -gt 0 ]; do
        case $1 in
            --sendmail) be_mailer=yes ;;
            --sql-user | --python | --prefix)
                case ${2-} in
                    '' | -*) fail "$1 needs a value" ;;
                esac
                case $1 in
                    --sql-user) sql_users="$sql_users $2" ;;
                    --python) python=$2 ;;
                    --prefix) prefix=$(realpath -m -- "$2") ;;
                esac
                shift
                ;;
            -h | --help) usage && exit ;;
            *) fail "unknown option $1; see --help" ;;
        esac
        shift
    done
    prefix=${prefix%/}
    source=$(dirname "$(dirname "$(realpath -- "$0")")")
    venv=$prefix/opt/mailqueued
    program=$venv/bin/mailqueued
    launcher=$venv/bin/sendmail
    config=$prefix/etc/mailqueued.toml
    secrets=$prefix/etc/mailqueued
    state=$prefix/var/lib/mailqueued
    private=$prefix/var/lib/mailqueued-private
    units=$prefix/usr/local/lib/systemd/system
}

# id_of passwd|group NAME prints the numeric id, and fails if there is no such account.
id_of() {
    if [ -n "$prefix" ]; then cat "$prefix/etc/$1" 2>/dev/null; else getent "$1" "$2"; fi |
        awk -F: -v name="$2" '$1 == name { print $3; found = 1 } END { exit !found }'
}

exists() {
    [ -e "$1" ] || [ -L "$1" ]
}

is_our_link() {
    case $(readlink "$1") in
        "$program" | "$launcher") return 0 ;;
        *) return 1 ;;
    esac
}

# Runs before anything is changed.
check_host() {
    case $prefix in
        *[!A-Za-z0-9_./-]*) fail "--prefix may hold only letters, digits and _ . / -" ;;
    esac
    [ "$(id -u)" = 0 ] || fail "run this as root, for instance with sudo"
    command -v systemd-sysusers >/dev/null || fail "systemd is needed; docs/deploy.md has other ways to run"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null ||
        fail "$python is not Python 3.15 or newer; name one with --python"
    python=$(realpath -- "$("$python" -c 'import sys; print(sys.executable)')") # Past a version manager's shim.
    case $python in
        /home/* | /root/*) fail "the service cannot reach $python in a home folder; name another with --python" ;;
    esac
    "$python" -c 'import ensurepip' 2>/dev/null || fail "$python cannot make environments; install its venv package"
    for user in $sql_users; do
        id_of passwd "$user" >/dev/null || fail "--sql-user: there is no user $user"
    done
    for link in /usr/local/bin/mailqueued ${be_mailer:+$mailer_links}; do
        if exists "$prefix$link" && ! is_our_link "$prefix$link"; then
            fail "$prefix$link belongs to another program, so nothing was changed." \
                "Remove that program first: see \"Replacing another mailer\" in docs/deploy.md"
        fi
    done
}

# SQL users get a group of their own, because the service's group can read the secrets.
create_accounts() {
    mkdir -p "$prefix/etc"
    {
        echo 'u mailqueued - "mailqueued outbound mail queue" /var/lib/mailqueued'
        echo 'g mailqueued-sql -'
        for user in mailqueued $sql_users; do echo "m $user mailqueued-sql"; done
    } | systemd-sysusers ${prefix:+"--root=$prefix"} -
    uid=$(id_of passwd mailqueued)
    gid=$(id_of group mailqueued)
    sql_gid=$(id_of group mailqueued-sql)
}

as_service() {
    (cd / && setpriv --reuid "$uid" --regid "$gid" --groups "$sql_gid" "$@")
}

# Beside the one in use, which goes on taking mail meanwhile, and stays if this fails.
build_program() {
    mkdir -p "$prefix/opt"
    folder=$(realpath -m -- "$venv") # The operator may have made it a link.
    work=$(mktemp -d "$folder.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    chmod 0755 "$work"
    staged=$work/new
    "$python" -m venv "$staged"
    # Callers of sendmail cannot write the byte code, and would compile the program on every call.
    "$staged/bin/python" -m pip install --quiet --disable-pip-version-check --compile "${source}[dkim]"
    as_service "$staged/bin/python" -c '' || fail "the service user cannot run $python; name another with --python"
    # Reading every name loads the libraries that the program imports lazily.
    as_service "$staged/bin/python" -c 'import mailqueued as m; [getattr(m, name) for name in dir(m)]' ||
        fail "the new program cannot load its libraries, so it was not installed"
}

build_launcher() {
    packages=$("$staged/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    "$staged/bin/python" "$source/deploy/make_launcher.py" "$staged/bin/sendmail" "$packages/mailqueued.py"
}

# Only an environment's scripts depend on its folder's name.
switch_program() {
    find "$staged/bin" -type f -exec sed -i "s#$staged#$venv#g" {} +
    ! exists "$folder" || mv "$folder" "$work/old"
    mv "$staged" "$folder"
}

# Prints a shipped file with its paths moved under the prefix.
relocated() {
    sed -E "s#/(etc|opt|run|var/lib)/mailqueued|/etc/aliases#$prefix&#g" "$source/deploy/$1"
}

install_config() {
    exists "$config" || relocated mailqueued.toml >"$config"
    exists "$secrets" || install -d -m 0750 -g "$gid" "$secrets"
    exists "$secrets/relay-password" || install -m 0640 -g "$gid" /dev/null "$secrets/relay-password"
    exists "$state" || install -d -m 0700 -o "$uid" -g "$gid" "$state"
    exists "$private" || install -d -m 0700 -o "$uid" -g "$gid" "$private"
}

# SQLite's side files take the database's mode and their creator's group. Without a setgid folder
# and a 0660 database, whoever opens it first would lock the other out.
share_database() {
    chgrp "$sql_gid" "$state"
    chmod 2770 "$state"
    # Not as root: others can write to this folder, and could leave a link to any file in it.
    as_service touch "$state/queue.db"
    as_service find "$state/" -maxdepth 1 -type f -uid "$uid" -regex '.*/queue\.db\(-wal\|-shm\|-lock\)?' \
        -exec chgrp "$sql_gid" {} + -exec chmod 0660 {} +
}

link_to() {
    mkdir -p "$(dirname "$2")"
    ln -sfT "$1" "$2"
}

# Links from an earlier install are brought up to date with or without --sendmail.
install_links() {
    link_to "$program" "$prefix/usr/local/bin/mailqueued"
    for link in $mailer_links; do
        if [ -n "$be_mailer" ] || is_our_link "$prefix$link"; then
            link_to "$launcher" "$prefix$link"
        fi
    done
}

install_units() {
    mkdir -p "$units"
    for unit in mailqueued.service mailqueued.socket; do
        relocated "systemd/$unit" >"$units/$unit"
    done
    if [ -z "$prefix" ] && [ -d /run/systemd/system ]; then
        systemctl daemon-reload
        systemctl try-restart mailqueued.service
    fi
}

print_next_steps() {
    cat <<EOF
mailqueued is installed. If this is the first time:
  1. Name your relay in $config
  2. Put its password in $secrets/relay-password
  3. mailqueued check
  4. systemctl enable --now mailqueued
EOF
    [ -z "$sql_users" ] || echo "Restart the programs of$sql_users, so that they join the group mailqueued-sql."
    [ -z "$be_mailer" ] || echo 'To keep apt from replacing the sendmail link, see docs/deploy.md.'
}

parse_arguments "$@"
check_host
create_accounts
build_program
build_launcher
switch_program
install_config
[ -z "$sql_users" ] || share_database
install_links
install_units
print_next_steps
