#!/bin/sh
# Makes the samples in this folder. Needs Debian's clang-19, clang-tools-19 and lld-19, and nvcc.
set -eu
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

hip() {
    name=$1 body=$2
    shift 2
    cat > "$work/$name.hip" <<SOURCE
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
__attribute__((global)) void $name(long *out) { $body; }
SOURCE
    clang-19 -x hip -nogpuinc -nogpulib -O2 -fPIC "$@" -c "$work/$name.hip" -o "$work/$name.o"
}
link() {
    name=$1
    shift
    clang-19 -shared -nostdlib -s -fuse-ld=lld -o "$name" "$@"
}

hip plain '*out = 1' --offload-arch=gfx90a:xnack- --offload-arch=gfx942
link instinct.bin "$work/plain.o"

hip first '*out = 1' --offload-compress --offload-arch=gfx1100 --offload-arch=gfx1201
hip second '*out = 2' --offload-compress --offload-arch=gfx1100 --offload-arch=gfx1030
link compressed.bin "$work/first.o" "$work/second.o"

hip generic '*out = 1' --offload-compress -mcode-object-version=6 --offload-arch=gfx11-generic
link generic.bin "$work/generic.o"

# A kernel that reads the tenth implicit argument asks for the hostcall buffer.
hip hostcall '*out = ((const long *)__builtin_amdgcn_implicitarg_ptr())[10]' \
    --offload-compress --offload-arch=gfx1100
link hostcall.bin "$work/hostcall.o"

echo '__global__ void one(int *out) { *out = 1; }' > "$work/one.cu"
nvcc -c -Xcompiler -fPIC -Xfatbin -compress-all "$work/one.cu" -o "$work/one.o" \
    -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=compute_90
link cuda.bin "$work/one.o"
chmod -x ./*.bin
