// The wgmmas for operands of one byte. They have a file of their own, so that other kernels need not parse them.
#pragma once
#include "wgmma.cuh"

#define BOTH_FORMS(TYPE, OPERANDS) WGMMAS(TYPE, OPERANDS, "") WGMMA_FROM_REGISTERS(TYPE, OPERANDS, WITHOUT)
BOTH_FORMS(Float8, "k32.f32.e4m3.e4m3")

#undef ACC
#undef HELD
#undef SIGNS
#define ACC int
#define HELD "+r"
#define SIGNS
using BothSigned = Bytes<signed char, signed char>;
using FirstSigned = Bytes<signed char, unsigned char>;
using SecondSigned = Bytes<unsigned char, signed char>;
using NoneSigned = Bytes<unsigned char, unsigned char>;
BOTH_FORMS(BothSigned, "k32.s32.s8.s8")
BOTH_FORMS(FirstSigned, "k32.s32.s8.u8")
BOTH_FORMS(SecondSigned, "k32.s32.u8.s8")
BOTH_FORMS(NoneSigned, "k32.s32.u8.u8")
