# Functions that run checks in the background, for `run` to source.

job_logs=$(mktemp -d)
declare -A job_ids=()

# start FUNCTION: runs it in the background, and keeps its output for `finish`.
start() {
    # A process group of its own lets `stop_jobs` reach its compilers too.
    set -m
    "$1" </dev/null >"$job_logs/$1" 2>&1 &
    set +m
    job_ids[$1]=$!
}

# finish FUNCTION: waits for it, prints its output, and fails if it failed.
finish() {
    local status=0
    wait "${job_ids[$1]}" || status=$?
    unset "job_ids[$1]"
    cat "$job_logs/$1"
    ((status == 0)) || echo "$1 failed" >&2
    return "$status"
}

stop_jobs() {
    local id
    for id in "${job_ids[@]}"; do
        kill -- "-$id" 2>/dev/null || true
    done
    rm -rf "$job_logs"
}
trap stop_jobs EXIT
