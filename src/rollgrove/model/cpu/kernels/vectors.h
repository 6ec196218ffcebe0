// SIMD types and helpers that all the kernels share.
//
// All tensors are fp32 and row-major. Sums are taken in a fixed order, so thread timing never changes a result.

#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

// LANES is the number of floats in a SIMD vector. The tests set it, to check every width on one machine.
#if defined(LANES)
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t int_vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int64_t size;

INLINE size min_size(size a, size b) { return a < b ? a : b; }

// Return e^x for x <= 0, exact but for the last bit or two. With x = n ln 2 + r, that is 2^n times the Taylor series
// of e^r. Below -87 the result would underflow, and is 0.
INLINE vector vector_exp(vector x) {
  const int_vector exponent = __builtin_convertvector(x * 1.44269504f - 0.5f, int_vector);  // 1.44... is 1 / ln 2
  const int_vector in_range = ~(x < -87.0f);
  const vector n = __builtin_convertvector(exponent, vector);
  const vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two terms, for precision
  vector series = 1 + r * (1.0f / 7);
  for (int order = 6; order > 0; order--) series = 1 + r * (1.0f / order) * series;
  // (exponent + 127) << 23 has the bits of the float 2^n.
  return (vector)((int_vector)(series * (vector)((exponent + 127) << 23)) & in_range);
}
