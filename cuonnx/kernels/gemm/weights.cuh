// The weights of a weight-only GEMM, which have one row for each column of the result.
//
// A thread loads them in vectors of 16 bytes. A load only starts the reads, and nothing touches what
// they give until the Vector is used, so that many are in flight at once.
#pragma once
#include "common.cuh"

template <class T>
struct DenseWeights {
    static constexpr int VECTOR = 16 / sizeof(T);
    const T* first;
    Index pitch, count;

    struct Vector {
        Pack<unsigned, 4> pairs;
        DEVICE unsigned pair_at(int, int number) const { return pairs.lanes[number]; }
    };

    DEVICE static unsigned matching_pair(const unsigned* activations, int number) { return activations[number]; }

    DEVICE Vector load(Index column, int k) const {
        Vector vector;
        load_once(vector.pairs.lanes, first + Int64(column) * pitch + k);
        return vector;
    }
};

// The `Zero` of weights whose zero point is always the middle of their range.
struct Symmetric {};

// Each weight is `(code - zero) * scale`, rounded to T. A block of weights along K shares a scale and a
// zero point. Zero points are Symmetric, of the type T, or bytes that are packed like the codes.
template <class T, int Bits, int Block, int K, class Zero>
struct QuantizedWeights {
    static constexpr int VECTOR = 128 / Bits, BLOCKS = K / Block, PER_BYTE = 8 / Bits, PER_WORD = 32 / Bits;
    static constexpr int GROUPS = Block < VECTOR ? VECTOR / Block : 1;  // blocks of a Vector
    static constexpr bool IS_PACKED = is_same<Zero, unsigned char>, IS_WHOLE = !is_same<Zero, T>;
    static constexpr unsigned MASK = (1 << Bits) - 1;
    const unsigned char* codes;
    const T* scales;
    const Zero* zeros;
    Index count;

    // A pair is two codes that lie 16 bits apart in a word, so that one mask takes both.
    static constexpr int PAIRS = PER_WORD / 2;  // of a word
    static constexpr bool IS_HALF = is_same<T, Half>, CAN_RAISE = IS_HALF || Bits < 8;
    static constexpr unsigned BOTH = 0x10001, MINUS = 0x8000 * BOTH, ONES = (IS_HALF ? 0x3c00 : 0x3f80) * BOTH;
    DEVICE static constexpr int first_of(int pair) { return pair / PAIRS * PER_WORD + pair % PAIRS; }

    // Picks the activations of a pair from those of a Vector.
    DEVICE static unsigned matching_pair(const unsigned* activations, int pair) {
        const int n = first_of(pair);
        return __byte_perm(activations[n / 2], activations[(n + PAIRS) / 2], n % 2 ? 0x7632 : 0x5410);
    }

    // A code becomes a float by going into the mantissa of a power of two, at the bit that counts 1. In a Half,
    // that can be wherever the code lies in its byte. `raised` gives that power of two plus `code`, twice.
    DEVICE static constexpr int shift(int pair) { return IS_HALF ? pair % PAIRS * Bits % 8 : 0; }
    DEVICE static constexpr unsigned raised(int pair, unsigned code) {
        return ((IS_HALF ? 0x6400 - (shift(pair) << 10) : 0x4300) | code << shift(pair)) * BOTH;
    }

    // In its methods, `k` is the Vector's position along K, and `n` that of a weight in the Vector.
    struct Vector {
        Pack<unsigned, 4> codes;
        T scales[GROUPS];
        Zero zeros[GROUPS];

        DEVICE float scale(int n) const { return scales[n / Block]; }

        // Gives `code - zero`. To set the low bits of a float that counts in ones is quicker than to
        // convert an integer.
        DEVICE float steps(int k, int n) const {
            constexpr unsigned COUNTS_ONES = 0x4b000000;
            const float raised = __uint_as_float(and_or(codes.lanes[n / PER_WORD] >> n % PER_WORD * Bits, MASK, COUNTS_ONES));
            if constexpr (IS_WHOLE) return raised - __uint_as_float(COUNTS_ONES | whole_zero(k, n));
            else return raised - __uint_as_float(COUNTS_ONES) - float(zeros[n / Block]);
        }

        DEVICE float zero(int k, int n) const {
            if constexpr (IS_WHOLE) return whole_zero(k, n);
            else return zeros[n / Block];
        }

        // Gives the codes of a pair, each plus the number that `raised` adds to it.
        DEVICE unsigned raised_pair(int pair) const {
            const int place = pair % PAIRS * Bits;
            return and_or(codes.lanes[pair / PAIRS] >> place - shift(pair), MASK * BOTH << shift(pair), raised(pair, 0));
        }

        // Gives a pair of weights as the tensor cores take them.
        DEVICE unsigned pair_at(int k, int number) const {
            const int n = first_of(number);
            if constexpr (IS_WHOLE && CAN_RAISE) return scaled(raised_pair(number), raised(number, whole_zero(k, n)), n);
            else return pair(T(), steps(k, n) * scale(n), steps(k, n + PAIRS) * scale(n));
        }

        // Gives the pair `threadIdx.x % 4` of the eight weights from `n` on, in their own order.
        DEVICE unsigned pair_of_lane(int k, int n) const {
            const unsigned* words = codes.lanes + n / PER_WORD;
            const UInt64 eight = Bits == 8 ? words[0] | UInt64(words[1]) << 32 : words[0] >> n % PER_WORD * Bits;
            const unsigned two = eight >> threadIdx.x % 4 * 2 * Bits;
            if constexpr (IS_WHOLE && CAN_RAISE) {
                return scaled(and_or(__byte_perm(two, two >> Bits, 0x0400), MASK * BOTH, raised(0, 0)), raised(0, whole_zero(k, n)), n);
            } else {
                return pair(T(), (float(two & MASK) - zero(k, n)) * scale(n), (float(two >> Bits & MASK) - zero(k, n)) * scale(n));
            }
        }

        // Gives `(codes - zero) * scale` for a raised pair and its raised zero point.
        DEVICE unsigned scaled(unsigned codes, unsigned zero, int n) const {
            return fma_pairs(T(), fma_pairs(T(), codes, ONES, MINUS | zero), scales[n / Block].bits * BOTH, MINUS);
        }

        DEVICE unsigned whole_zero(int k, int n) const {
            if constexpr (IS_PACKED) return zeros[n / Block] >> (unsigned(k) / Block + n / Block) % PER_BYTE * Bits & MASK;
            else return 1 << Bits - 1;
        }
    };

    DEVICE Vector load(Index column, int k) const {
        Vector vector;
        load_once(vector.codes.lanes, codes + Int64(column) * (K / PER_BYTE) + k / VECTOR * 16);
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            const int block = int(unsigned(k) / Block) + group;
            vector.scales[group] = (scales + Int64(column) * BLOCKS)[block];
            if constexpr (IS_PACKED) vector.zeros[group] = zeros[column * ((BLOCKS + PER_BYTE - 1) / PER_BYTE) + block / PER_BYTE];
            else if constexpr (!IS_WHOLE) vector.zeros[group] = zeros[column * BLOCKS + block];
        }
        return vector;
    }
};

// Some adjacent columns of one matrix of weights. If they `MayOverhang`, those past its last column repeat that one.
template <class Weights>
struct Columns {
    Weights weights;
    Index first;

    template <bool MayOverhang>
    DEVICE typename Weights::Vector load(Index n, int k) const {
        return weights.load(MayOverhang ? lesser_of<Index>(first + n, weights.count - 1) : first + n, k);
    }
};

// Finds a column of the result among matrices that stand side by side, such as those of Q, K and V.
template <class Weights, class... Others>
DEVICE Columns<Weights> columns_from(Index column, const Weights& weights, const Others&... others) {
    if constexpr (sizeof...(others) > 0)
        if (column >= weights.count) return columns_from(column - weights.count, others...);
    return {weights, column};
}
