// What the kernels share. All is fp32 and row-major, and sums are taken in an order that no timing changes.

#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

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
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int64_t size;

INLINE size least(size a, size b) { return a < b ? a : b; }

// e^x for x <= 0, to the last bit or two: a power of two, times Taylor's series of the rest.
INLINE vector exponential(vector x) {
  const integers whole = __builtin_convertvector(x * 1.44269504f - 0.5f, integers), in_range = ~(x < -87.0f);
  const vector n = __builtin_convertvector(whole, vector), rest = x - n * 0.693359375f + n * 2.12194440e-4f;
  vector series = 1 + rest * (1.0f / 7);
  for (int order = 6; order > 0; order--) series = 1 + rest * (1.0f / order) * series;
  return (vector)((integers)(series * (vector)((whole + 127) << 23)) & in_range);
}
