// Hopper's warpgroup MMA (wgmma), which only sm_90a has. A warpgroup is four warps.
//
// A wgmma is c += a * b^T, in which each warp has 16 rows of c. It runs asynchronously, and reads
// 32 bytes from each row of two Tiles whose rows are 128 bytes long.
#pragma once
#include "ptx.cuh"

// These change how many registers each thread of a warpgroup has.
template <int Kept> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Kept)); }
template <int Total> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Total)); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// wgmma_bytes.cuh defines these three anew for integers.
#define ACC float
#define HELD "+f"
#define SIGNS ", 1, 1"
#define FOUR(n) HELD(c[n][0]), HELD(c[n][1]), HELD(c[n][2]), HELD(c[n][3])
#define SIXTEEN(n) FOUR(n), FOUR(n + 1), FOUR(n + 2), FOUR(n + 3)
#define THIRTY_TWO(n) SIXTEEN(n), SIXTEEN(n + 4)
#define FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_16 FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_24 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FIRST_32 FIRST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_16 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_64 FIRST_32 "," NEXT_16 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LAST_32 "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
                "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"

// Keeps the compiler from moving the work on some registers past this point, either way.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x)); }
DEVICE void pin(unsigned& x) { asm volatile("" : "+r"(x)); }

template <class T, int N>
DEVICE void pin(T (&registers)[N]) {
#pragma unroll
    for (T& each : registers) pin(each);
}

template <class... Operands>
DEVICE void wgmma_fence(Operands&... operands) {
    (pin(operands), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` groups are left, after which `results` may be read.
template <int Pending, class... Results>
DEVICE void wgmma_wait(Results&... results) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
    (pin(results), ...);
}

// Describes a Tile to wgmma: its address, the bytes to the next Tile of a transposed operand, then 1024
// bytes from 8 rows to the next, then the 128-byte swizzle.
DEVICE UInt64 smem_descriptor(const void* tile, unsigned offset = 0, unsigned to_next = 0) {
    return (smem_address(tile) % (1 << 18) / 16 + offset / 16 + ((to_next ? to_next / 16 : 1) << 16)) | 64ull << 32 | 1ull << 62;
}

// Unless it `Adds`, a wgmma overwrites c. Both operands begin `offset` bytes into their Tiles.
#define WGMMA(TYPE, OPERANDS, OPTIONS, WIDTH, PLACES, ...)                                              \
    template <bool Adds = true>                                                                         \
    DEVICE void wgmma(TYPE, ACC (&c)[WIDTH / 8][4], const void* a, const void* b, int a_offset = 0, int b_offset = 0) { \
        asm volatile(                                                                                   \
            "wgmma.mma_async.sync.aligned.m64n" #WIDTH OPERANDS " " PLACES SIGNS OPTIONS ";"            \
            : __VA_ARGS__                                                                               \
            : "l"(smem_descriptor(a, a_offset)), "l"(smem_descriptor(b, b_offset)), "n"(int(Adds)));    \
    }
#define WGMMAS(...)                                                                                     \
    WGMMA(__VA_ARGS__, 32, "{" FIRST_16 "}, %16, %17, %18", SIXTEEN(0))                                 \
    WGMMA(__VA_ARGS__, 64, "{" FIRST_32 "}, %32, %33, %34", THIRTY_TWO(0))                                   \
    WGMMA(__VA_ARGS__, 96, "{" FIRST_32 "," NEXT_16 "}, %48, %49, %50", THIRTY_TWO(0), SIXTEEN(8)) \
    WGMMA(__VA_ARGS__, 128, "{" FIRST_64 "}, %64, %65, %66", THIRTY_TWO(0), THIRTY_TWO(8))                        \
    WGMMA(__VA_ARGS__, 192, "{" FIRST_64 "," LAST_32 "}, %96, %97, %98", THIRTY_TWO(0), THIRTY_TWO(8), THIRTY_TWO(16))
WGMMAS(Half, "k16.f32.f16.f16", ", 0, 0")
WGMMAS(BFloat16, "k16.f32.bf16.bf16", ", 0, 0")
WGMMAS(float, "k8.f32.tf32.tf32", "")

// This form takes `a` in registers, as a warp's mma does, and `Width` rows of `b` from `offset` bytes on.
// With `ToNext`, it is c += a * b instead: b has 16 rows, and its columns go on in a Tile that many bytes later.
#define OF_WIDTH(WIDTH, OPERANDS, PLACES, ...)                                                          \
    if constexpr (Width == WIDTH)                                                                       \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #WIDTH OPERANDS " " PLACES ";"                 \
                     : __VA_ARGS__                                                                      \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(smem_descriptor(b, offset, ToNext)), \
                       "n"(int(Adds)), "n"(int(ToNext > 0)));
#define WGMMA_FROM_REGISTERS(TYPE, OPERANDS, OPTIONS)                                                   \
    template <int Width, bool Adds = true, int ToNext = 0>                                              \
    DEVICE void wgmma(TYPE, ACC (*c)[4], const unsigned (&a)[4], const void* b, int offset) {           \
        static_assert(Width % 16 == 0 && Width <= 128 && Width != 80 && Width != 112);                  \
        OF_WIDTH(16, OPERANDS, "{" FIRST_8 "}, {%8,%9,%10,%11}, %12, %13" SIGNS OPTIONS(", %14"), FOUR(0), FOUR(1)) \
        OF_WIDTH(32, OPERANDS, "{" FIRST_16 "}, {%16,%17,%18,%19}, %20, %21" SIGNS OPTIONS(", %22"), SIXTEEN(0)) \
        OF_WIDTH(48, OPERANDS, "{" FIRST_24 "}, {%24,%25,%26,%27}, %28, %29" SIGNS OPTIONS(", %30"), SIXTEEN(0), FOUR(4), FOUR(5)) \
        OF_WIDTH(64, OPERANDS, "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, %37" SIGNS OPTIONS(", %38"), THIRTY_TWO(0)) \
        OF_WIDTH(96, OPERANDS, "{" FIRST_32 "," NEXT_16 "}, {%48,%49,%50,%51}, %52, %53" SIGNS OPTIONS(", %54"), THIRTY_TWO(0), SIXTEEN(8)) \
        OF_WIDTH(128, OPERANDS, "{" FIRST_64 "}, {%64,%65,%66,%67}, %68, %69" SIGNS OPTIONS(", %70"), THIRTY_TWO(0), THIRTY_TWO(8)) \
    }
#define WITH(TEXT) TEXT
#define WITHOUT(TEXT)
WGMMA_FROM_REGISTERS(Half, "k16.f32.f16.f16", WITH)
WGMMA_FROM_REGISTERS(BFloat16, "k16.f32.bf16.bf16", WITH)
WGMMA_FROM_REGISTERS(float, "k8.f32.tf32.tf32", WITHOUT)
