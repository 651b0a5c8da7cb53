#!/usr/bin/env bash
# Fuzzes each framing and the connection state machine, all at once, for ten minutes.
# Arguments go to libFuzzer. An input that fails is left in build/fuzz.
source tools/common.sh
need_debian clang libclang-rt-14-dev llvm-14
mkdir -p build/fuzz
[ $# -gt 0 ] || set -- -max_total_time=600

build() {
    clang "${CSRC_FLAGS[@]}" $WARNINGS -Wno-unused-parameter -O1 -g -fsanitize=fuzzer,address,undefined \
        -fno-sanitize-recover=all csrc/os/memory.c csrc/net/{buffer,framing}.c "${@:2}" -o "build/fuzz/$1"
}

for kind in lines delimited prefixed fixed; do build $kind -DKIND="FP_${kind^^}" tests/c/fuzz_framing.c; done
build connection tests/c/fuzz_connection.c -Wl,--wrap=fp_now -ffunction-sections -Wl,--gc-sections \
    csrc/net/{conn,engine,native,remote,timeout,transfer,worker}.c csrc/os/{spin,sync_posix}.c \
    -DFP_PORTABLE csrc/poller/poller.c -Wl,--defsym=fp_poll_backend=0

declare -A jobs
for name in lines delimited prefixed fixed connection; do
    mkdir -p "build/fuzz/$name-corpus"
    setarch -R "build/fuzz/$name" -max_len=600 -timeout=60 -artifact_prefix="build/fuzz/$name-" "$@" \
        "build/fuzz/$name-corpus" 2>"build/fuzz/$name.log" &
    jobs[$name]=$!
done
status=0
for name in "${!jobs[@]}"; do
    if wait "${jobs[$name]}"; then
        echo "$name: $(grep '^Done' "build/fuzz/$name.log")"
    else
        grep -v '^#[0-9]' "build/fuzz/$name.log" | tail -n 40
        status=1
    fi
done
exit $status
