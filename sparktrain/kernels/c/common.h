/* Types and arithmetic that all kernels share.
 *
 * library.c is compiled once for each instruction set and floating-point type. All instruction
 * sets give the same bits, so that ranks on different processors keep the same weights. That is
 * why the compiler may fuse no multiply-add, and why sums have a fixed number of lanes.
 *
 * A kernel takes the arguments of its twin in order, and then the lengths of their axes in the
 * order in which they first appear. Python has checked all of them. An output may be the very
 * array that an input is, but may not overlap one otherwise. No kernel allocates.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define JOINED(set, name, bits) set##_##name##bits
#define EXPANDED(set, name, bits) JOINED(set, name, bits)
#define REAL_KERNEL(name) EXPANDED(INSTRUCTION_SET, name, BITS)
#define KERNEL(name) EXPANDED(INSTRUCTION_SET, name, )

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
/* For a loop whose turns don't depend on each other. */
#define VECTORIZED _Pragma("omp simd")
/* With a constant for its kind, each case becomes a loop that has no branch in it. */
#define CASE(KIND, loop, ...)    \
    case KIND:                   \
        loop(KIND, __VA_ARGS__); \
        break

/* An array may start at any byte, as a field of a record does. */
#define UNALIGNED __attribute__((aligned(1)))
typedef int64_t index_t UNALIGNED;
typedef uint64_t bits64 UNALIGNED;
typedef uint16_t bits16 UNALIGNED;
typedef double float64 UNALIGNED;

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#if BITS == 32
typedef float real UNALIGNED;
#define real_abs fabsf
#define real_sqrt sqrtf
#define real_copysign copysignf
#else
typedef double real UNALIGNED;
#define real_abs fabs
#define real_sqrt sqrt
#define real_copysign copysign
#endif

/* Both pass on a NaN in `x`. */
INLINE real at_least(real x, real least) { return x < least ? least : x; }
INLINE real at_most(real x, real most) { return x > most ? most : x; }

#if BITS == 32
/* The C library's functions take one value at a time, so float32 has series that vectorize. */

/* exp(x) is `*power * (1 + result)`, where `*power` is a power of two. */
INLINE float reduced_exp(float x, float *power) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the last bits */
    x = at_most(at_least(x, -87), 87);
    float shifted = x * 1.44269504f + rounder;
    float exponent = shifted - rounder;
    *power = float_of((bits_of(shifted) + 127) << 23);
    float r = x - exponent * 0.693359375f + exponent * 2.12194440e-4f; /* log(2), in two parts */
    float series = 1.0f / 720 + r * (1.0f / 5040);
    series = 1.0f / 120 + r * series;
    series = 1.0f / 24 + r * series;
    series = 1.0f / 6 + r * series;
    series = 1.0f / 2 + r * series;
    return r + r * r * series;
}

INLINE real real_exp(real x) {
    float power, rest = reduced_exp(x, &power);
    return power * (1 + rest);
}

INLINE real real_tanh(real x) {
    float power, rest = reduced_exp(2 * real_abs(x), &power);
    float exp_less_one = power * rest + (power - 1);
    return real_copysign(exp_less_one / (exp_less_one + 2), x);
}

/* For x from 0 to 1, as 2 atanh(x / (2 + x)). */
INLINE real real_log1p(real x) {
    float s = x / (2 + x), square = s * s;
    float series = 1.0f / 11 + square * (1.0f / 13);
    series = 1.0f / 9 + square * series;
    series = 1.0f / 7 + square * series;
    series = 1.0f / 5 + square * series;
    series = 1.0f / 3 + square * series;
    return 2 * (s + s * square * series);
}

/* Abramowitz and Stegun's 7.1.26. `bell` is exp(-x * x). */
INLINE real real_erf(real x, real bell) {
    float t = 1 / (1 + 0.3275911f * real_abs(x));
    float series = (1.061405429f * t - 1.453152027f) * t;
    series = (series + 1.421413741f) * t;
    series = (series - 0.284496736f) * t;
    series = (series + 0.254829592f) * t;
    return real_copysign(1 - series * bell, x);
}
#else
#define real_exp exp
#define real_tanh tanh
#define real_log1p log1p
#define real_erf(x, bell) erf(x)
#endif

/* Beyond 40, gradients would turn denormal. */
INLINE real sigmoid(real x) { return 1 / (1 + real_exp(-at_least(x, -40))); }

enum { LANES = 16 };

/* The sum of `x` or, with `factors`, their inner product. */
INLINE real sum_of(const real *x, const real *factors, int64_t count) {
    real lanes[LANES] = {0}, total = 0;
    int64_t at = 0;
    if (count >= LANES) {
        for (; at + LANES <= count; at += LANES) {
            VECTORIZED EACH(i, LANES) lanes[i] += factors ? x[at + i] * factors[at + i] : x[at + i];
        }
        EACH(i, LANES / 4) total += (lanes[i] + lanes[i + 4]) + (lanes[i + 8] + lanes[i + 12]);
    }
    for (; at < count; at++) total += factors ? x[at] * factors[at] : x[at];
    return total;
}

/* A loop of unknown length is slow to start, so an embedding's short rows go in fixed pieces. */
enum { PIECE = 8, MOST_PIECES = 8 };

INLINE int64_t in_pieces_of(int64_t count) {
    return count <= PIECE * MOST_PIECES ? count - count % PIECE : 0;
}

INLINE void add_to(real *total, const real *x, int64_t count) {
    int64_t at = 0;
    for (; at < in_pieces_of(count); at += PIECE) {
        VECTORIZED EACH(i, PIECE) total[at + i] += x[at + i];
    }
    if (at < count) VECTORIZED EACH(i, count - at) total[at + i] += x[at + i];
}

INLINE void copy_to(real *target, const real *x, int64_t count) {
    int64_t at = 0;
    for (; at < in_pieces_of(count); at += PIECE) {
        VECTORIZED EACH(i, PIECE) target[at + i] = x[at + i];
    }
    if (at < count) memcpy(target + at, x + at, (count - at) * sizeof(real));
}

INLINE void clear(real *x, int64_t count) {
    if (x) memset(x, 0, count * sizeof(real));
}

/* Rows far apart in memory are each a cache miss, which need not wait for the one before. */
enum { CACHE_LINE = 64, ROWS_AHEAD = 4, SHORT_ROWS_AHEAD = 16 };
