// The instructions that plain C++ cannot express. The tests replace this file, cluster.cuh, tma.cuh
// and those of wgmma to run all the other CUDA source on a CPU. No CUDA header is included, so NVRTC is
// enough. The HAS_ macros come from the Target.
#pragma once

#define DEVICE __device__ __forceinline__

struct Half {
    unsigned short bits;
    Half() = default;
    DEVICE Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    DEVICE operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};

struct BFloat16 {
    unsigned short bits;
    BFloat16() = default;
    DEVICE BFloat16(float x) {
#if HAS_BF16
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
        const unsigned word = __float_as_uint(x);
        bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
    }
    DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

#if HAS_NAN_MAX
// These take one instruction each, where the templates of math.cuh take three.
DEVICE float greater_of(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float lesser_of(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// Waits for the previous kernel. With programmatic dependent launch (PDL), a kernel may start while
// that one still runs, so until it has called this, it may read sizes and weights only. Other
// pointers must not be __restrict__, which would let the compiler move their loads above the wait.
DEVICE void pdl_wait() {
#if HAS_PDL
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// This kernel never runs. The host reads `Bytes` from its name in the cubin, so that the size of
// shared memory has no second formula in Python.
template <int Bytes>
__global__ void needs_shared_bytes() {}

template <class T>
DEVICE T* dynamic_shared_memory() {
    (void)needs_shared_bytes<sizeof(T)>;
    extern __shared__ __align__(1024) unsigned char bytes[];
    return reinterpret_cast<T*>(bytes);
}

DEVICE unsigned smem_address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Starts to fill 16 bytes of shared memory: the first `bytes` from global memory, and the rest with 0.
// Without cp.async, the copy is synchronous.
DEVICE void cp_async_partial(void* shared, const void* global, int bytes) {
#if HAS_CP_ASYNC
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
                 ::"r"(smem_address(shared)), "l"(global), "r"(bytes) : "memory");
#else
    const uint4 all = bytes ? *static_cast<const uint4*>(global) : uint4{};
    const auto kept = [=](unsigned word, int first) { return word & __funnelshift_lc(~0u, 0, 8 * max(bytes - first, 0)); };
    *static_cast<uint4*>(shared) = {kept(all.x, 0), kept(all.y, 4), kept(all.z, 8), kept(all.w, 12)};
#endif
}

// Copies all 16 bytes or none, which takes fewer instructions. `KeepInL1` is for data that is read again.
template <bool KeepInL1 = false>
DEVICE void cp_async(void* shared, const void* global, bool present) {
#if HAS_CP_ASYNC
#define COPY(CACHE)                                                                                     \
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async" CACHE ".shared.global [%0], [%1], 16, p; }" \
                 ::"r"(smem_address(shared)), "l"(global), "r"(int(present)) : "memory")
    if (KeepInL1) COPY(".ca");
    else COPY(".cg");
#else
    cp_async_partial(shared, global, 16 * present);
#endif
}

DEVICE void cp_async_commit() {
#if HAS_CP_ASYNC
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int Pending>
DEVICE void cp_async_wait() {
#if HAS_CP_ASYNC
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Reads 16 bytes of a stream, such as weights. They pass by L1 and leave L2 first, so both keep what is read again.
DEVICE void load_once(unsigned (&to)[4], const void* global) {
#if HAS_CP_ASYNC
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(global), "l"(policy));
#else
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(global));
#endif
}

// Gives `x & mask | bits`. With two constants, the compiler would take two instructions.
DEVICE unsigned and_or(unsigned x, unsigned mask, unsigned bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
}

DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#if HAS_FP8
DEVICE unsigned char to_float8(float x) {
    unsigned short codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(codes) : "f"(x));
    return codes;
}
#endif

#if HAS_VECTOR_ATOMICS
DEVICE void atomic_add(float* at, const float (&x)[4]) {
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(at), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
}
#endif

// The rest needs tensor cores. Turing's take only Half and bytes.

// These name the operands of an MMA where their types do not: two kinds of integers, or the codes of float8_e4m3fn.
template <class A, class B> struct Bytes {};
struct Float8 {};

DEVICE unsigned to_tf32(float x) {
    unsigned bits;
#if HAS_TF32_RN
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));  // one instruction, unlike rna
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
    return bits;
}

// Packs two values into one register, as the type of the first argument.
DEVICE unsigned pair(Half, float low, float high) {
#if HAS_AMPERE_MMA
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return Half(low).bits | unsigned(Half(high).bits) << 16;
#endif
}

DEVICE unsigned pair(BFloat16, float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Computes `a * b + c` on two values at once, which have the type of the first argument.
#define FMA_PAIRS(TYPE, OPERAND)                                                                        \
    DEVICE unsigned fma_pairs(TYPE, unsigned a, unsigned b, unsigned c) {                               \
        asm("fma.rn." OPERAND "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));                         \
        return a;                                                                                       \
    }
FMA_PAIRS(Half, "f16")
FMA_PAIRS(BFloat16, "bf16")

// Loads four matrices of 8 rows of 16 bytes. Each lane names one row, and gets 4 bytes of each matrix.
#define LDMATRIX(NAME, OPTION)                                                                          \
    DEVICE void NAME(unsigned (&to)[4], const void* row) {                                              \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" OPTION ".shared.b16 {%0,%1,%2,%3}, [%4];"          \
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                               \
                     : "r"(smem_address(row)));                                                         \
    }
LDMATRIX(ldmatrix, "")
LDMATRIX(ldmatrix_trans, ".trans")

#if HAS_AMPERE_MMA
// Computes c += a * b in a warp, where c is 16 by 8 and K is 32 bytes long.
#define MMA(TYPE, SHAPE, OPERAND)                                                                       \
    DEVICE void mma(TYPE, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {            \
        asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." OPERAND "." OPERAND ".f32 "              \
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                            \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                   \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                   \
    }
MMA(Half, "m16n8k16", "f16")
MMA(BFloat16, "m16n8k16", "bf16")
MMA(float, "m16n8k8", "tf32")
MMA(Float8, "m16n8k32", "e4m3")

// Does the same for 8-bit integers, each operand signed or not. The accumulators wrap.
#define MMA_OF_BYTES(A, B, OPERANDS)                                                                    \
    DEVICE void mma(Bytes<A, B>, int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {       \
        asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." OPERANDS ".s32 "                          \
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                            \
                     : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                   \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                   \
    }
#else
// Turing does the same in pieces: K of 16 bytes at a time, and for bytes 8 rows at a time.
DEVICE void mma(Half, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#pragma unroll
    for (int k = 0; k < 2; ++k)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
}

#define MMA_OF_BYTES(A, B, OPERANDS)                                                                    \
    DEVICE void mma(Bytes<A, B>, int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {       \
        _Pragma("unroll") for (int n = 0; n < 4; ++n)                                                   \
            asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." OPERANDS ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
                         : "+r"(c[n % 2 * 2]), "+r"(c[n % 2 * 2 + 1])                                   \
                         : "r"(a[n]), "r"(n / 2 ? b1 : b0));                                            \
    }
#endif
MMA_OF_BYTES(signed char, signed char, "s8.s8")
MMA_OF_BYTES(signed char, unsigned char, "s8.u8")
MMA_OF_BYTES(unsigned char, signed char, "u8.s8")
MMA_OF_BYTES(unsigned char, unsigned char, "u8.u8")
