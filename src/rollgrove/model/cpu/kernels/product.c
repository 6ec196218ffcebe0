// Products of few rows. No row of the batch changes another's result.

#include "vectors.h"

int lanes(void) { return LANES; }

// With two vectors of inputs, this many rows of weights keep twelve sums in registers.
#define TILE 6

// TILE outputs for up to two vectors of inputs. Meanwhile the next tile's weights are fetched from memory.
INLINE void tile(const int width, const vector *inputs, const float *weights, size outputs, size depth,
                 const float *next, size ahead, float sums[TILE][2 * LANES]) {
  const float *rows[TILE];
  vector sum[TILE][2] = {0};
  for (int r = 0; r < TILE; r++) rows[r] = weights + least(r, outputs - 1) * depth;
  for (size k = 0; k < depth; k++) {
    const vector first = inputs[k * width], second = inputs[k * width + width - 1];
    __builtin_prefetch(next + k * ahead, 0, 2);
    for (int r = 0; r < TILE; r++) {
      sum[r][0] += first * rows[r][k];
      if (width == 2) sum[r][1] += second * rows[r][k];
      __asm__ volatile("" ::: "memory");  // or all weights are loaded first, and push the sums out of their registers
    }
  }
  for (int r = 0; r < TILE; r++)
    for (int v = 0; v < width; v++) *(vector *)&sums[r][v * LANES] = sum[r][v];
}

// result = inputs @ weights.T. The weights are read once, as they lie; it is the few inputs that are rearranged.
// `scratch` has room for the inputs, rounded up to whole pairs of vectors.
void product(const float *inputs, const float *weights, float *result, float *scratch, size rows, size outputs,
             size depth, int threads) {
  if (rows == 0) return;
  const size panel = 2 * LANES, panels = (rows + panel - 1) / panel, ahead = (TILE + panels - 1) / panels;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (size first = 0; first < rows; first += panel)
      for (size start = 0; start < depth; start += 16) {
        const size width = rows - first > LANES ? panel : LANES;
        for (size row = 0; row < width; row++)
          for (size k = start; k < least(start + 16, depth); k++)
            scratch[first * depth + k * width + row] = first + row < rows ? inputs[(first + row) * depth + k] : 0;
      }
#pragma omp for schedule(guided, 4)
    for (size output = 0; output < outputs; output += TILE)
      for (size first = 0; first < rows; first += panel) {
        float sums[TILE][2 * LANES];
        const vector *some = (const vector *)(scratch + first * depth);
        const float *own = weights + output * depth, *next = own + (TILE + first / panel * ahead) * depth;
        if (rows - first > LANES) tile(2, some, own, outputs - output, depth, next, ahead, sums);
        else tile(1, some, own, outputs - output, depth, next, ahead, sums);
        for (size row = 0; row < least(panel, rows - first); row++)
          for (size r = 0; r < least(TILE, outputs - output); r++)
            result[(first + row) * outputs + output + r] = sums[r][row];
      }
  }
}
