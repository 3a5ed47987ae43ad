# shellcheck shell=bash
# Commands for a compute node, passed as files from a login node. A call is a folder in the node's
# mailbox, holding `argv`, the streams `in` and `out` as numbered pieces, `err` and `code`.
#
# All of it suits NFS, which caches what it knows of files for up to a minute: a file is closed
# before it gets its name, and a folder is opened, which revalidates it, before a name is sought.

nap() { # HUNDREDTHS, with no new process
    local seconds
    [[ $_never ]] || exec {_never}<> <(:)
    printf -v seconds %d.%02d $(($1 / 100)) $(($1 % 100))
    read -r -t "$seconds" -u "$_never" _
    return 0
}

has_appeared() { # PATH
    true 2>/dev/null <"${1%/*}" && [[ -e $1 ]]
}

publish() { # PATH TEXT
    printf '%s\n' "$2" >"$1.$BASHPID.new" && mv -f -- "$1.$BASHPID.new" "$1"
}

call_is_open() { # CALL
    [[ -d $1 && ! -e ${1%/*}/closed ]]
}

send() { # STREAM < DATA; an empty piece ends it
    local number=0 more=1
    while [[ $more ]]; do
        while [[ -e $1.$((number - 16)) ]] && has_appeared "$1.$((number - 16))"; do
            call_is_open "${1%/*}" || return
            nap 5
        done
        dd bs=1M count=1 "of=$1.new" 2>/dev/null || return
        [[ -s $1.new ]] || more=
        mv -- "$1.new" "$1.$((number++))" || return
    done
}

receive() { # STREAM. Each piece is removed once read, as it may hold secrets.
    local number=0 waits=0 open
    while :; do
        open=1
        true <"${1%/*/*}" && call_is_open "${1%/*}" || open=
        if ! has_appeared "$1.$number"; then
            [[ $open ]] || return
            nap $((++waits < 100 ? 1 + waits / 25 : 20))
        elif [[ -s $1.$number ]]; then
            cat -- "$1.$number" && rm -f -- "$1.$((number++))" || return
            waits=0
        else
            return 0
        fi
    done
}

place_call() { # MAILBOX ID ARG...: on the login node, as if the command ran there
    local call=$1/$2.call code
    exec 3<&0 4>&2 2>/dev/null
    if mkdir -- "$1/$2" && printf '%s\0' "${@:3}" >"$1/$2/argv" && mv -T -- "$1/$2" "$call"; then
        (umask 077 && send "$call/in") <&3 >/dev/null 4>&- &
        if receive "$call/out"; then
            until has_appeared "$call/code" || ! call_is_open "$call"; do nap 1; done
            read -r code <"$call/code" && cat -- "$call/err" >&4
        fi
        kill $!
        rm -rf -- "$call"
    fi
    [[ $code ]] || echo "the allocation has ended" >&4
    exit "${code:-255}"
}

answer_call() { # CALL: on the compute node
    local argv=() word
    # Where Slurm finds a job's processes by their parents, a runner must not be orphaned.
    trap : TERM
    while IFS='' read -r -d '' word; do argv+=("$word"); done <"$1/argv"
    (trap '' TERM && receive "$1/in") |
        (trap : TERM && "${argv[@]}" 2>"$1/err"; publish "$1/code" $? >/dev/null) |
        (trap '' TERM && umask 077 && send "$1/out")
}
