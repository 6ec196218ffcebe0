// Matrix multiplication for few input rows, as in a decode step. A row's result does not depend on the other rows.

#include "vectors.h"

int lanes(void) { return LANES; }

// The number of weight rows in a tile. With two vectors of inputs, that keeps twelve sums in registers.
#define TILE 6

// Compute TILE output features for `width` (1 or 2) vectors of input rows, and prefetch the next tile's weights.
// `inputs` is [in_features, width] vectors, with one input row in each lane.
INLINE void matmul_tile(const int width, const vector *inputs, const float *weights, size remaining_features,
                        size in_features, const float *prefetch, size prefetch_stride, float sums[TILE][2 * LANES]) {
  const float *rows[TILE];
  vector sum[TILE][2] = {0};
  // A tile that reaches past the last weight row repeats that row.
  for (int r = 0; r < TILE; r++) rows[r] = weights + min_size(r, remaining_features - 1) * in_features;
  for (size k = 0; k < in_features; k++) {
    const vector first = inputs[k * width];
    const vector second = inputs[k * width + width - 1];
    __builtin_prefetch(prefetch + k * prefetch_stride, 0, 2);
    for (int r = 0; r < TILE; r++) {
      sum[r][0] += first * rows[r][k];
      if (width == 2) sum[r][1] += second * rows[r][k];
      // Without this barrier gcc loads all the weights first, which pushes the sums out of their registers.
      __asm__ volatile("" ::: "memory");
    }
  }
  for (int r = 0; r < TILE; r++)
    for (int v = 0; v < width; v++) *(vector *)&sums[r][v * LANES] = sum[r][v];
}

// Compute result [rows, out_features] = inputs [rows, in_features] @ weights [out_features, in_features].T
//
// The weights are read once, in their own layout. The inputs, which are much smaller, are transposed into `scratch` in
// blocks of 2 * LANES rows. `scratch` must have room for the inputs, with `rows` rounded up to a whole block.
void matmul(const float *inputs, const float *weights, float *result, float *scratch, size rows, size out_features,
            size in_features, int threads) {
  if (rows == 0) return;
  const size block_rows = 2 * LANES;
  const size num_blocks = (rows + block_rows - 1) / block_rows;
  // Each block of inputs prefetches this many weight rows of the next tile.
  const size prefetch_rows = (TILE + num_blocks - 1) / num_blocks;
#pragma omp parallel num_threads(threads)
  {
    // Transpose the inputs, and pad them with zeros.
#pragma omp for collapse(2)
    for (size first_row = 0; first_row < rows; first_row += block_rows)
      for (size first_k = 0; first_k < in_features; first_k += 16) {
        const size width = rows - first_row > LANES ? block_rows : LANES;
        for (size row = 0; row < width; row++)
          for (size k = first_k; k < min_size(first_k + 16, in_features); k++)
            scratch[first_row * in_features + k * width + row] =
                first_row + row < rows ? inputs[(first_row + row) * in_features + k] : 0;
      }

    // Multiply each tile of weights by each block of inputs.
#pragma omp for schedule(guided, 4)
    for (size feature = 0; feature < out_features; feature += TILE)
      for (size first_row = 0; first_row < rows; first_row += block_rows) {
        float sums[TILE][2 * LANES];
        const vector *block = (const vector *)(scratch + first_row * in_features);
        const float *tile = weights + feature * in_features;
        const float *prefetch = tile + (TILE + first_row / block_rows * prefetch_rows) * in_features;
        if (rows - first_row > LANES)
          matmul_tile(2, block, tile, out_features - feature, in_features, prefetch, prefetch_rows, sums);
        else
          matmul_tile(1, block, tile, out_features - feature, in_features, prefetch, prefetch_rows, sums);
        for (size row = 0; row < min_size(block_rows, rows - first_row); row++)
          for (size r = 0; r < min_size(TILE, out_features - feature); r++)
            result[(first_row + row) * out_features + feature + r] = sums[r][row];
      }
  }
}
