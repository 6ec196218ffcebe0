// The gated delta rule in a decode step. It is bound by memory, and moves each state from and to memory only once.
//
// A row is one sequence that is being decoded. `value_width` is the size of a value, counted in SIMD vectors.

#include "vectors.h"

// Update `count` (at most 8) vectors of each line of one head's matrix, and compute those vectors of its output.
INLINE void update_columns(const int count, const float *query, const float *key, const vector *value, float decay,
                           float beta, vector *matrix, size key_size, size value_width, vector *output) {
  vector update[8] = {0}, sum[8] = {0};
  for (size k = 0; k < key_size; k++)
    for (int v = 0; v < count; v++) update[v] += matrix[k * value_width + v] * key[k];
  for (int v = 0; v < count; v++) update[v] = (value[v] - update[v] * decay) * beta;
  for (size k = 0; k < key_size; k++)
    for (int v = 0; v < count; v++) {
      const vector entry = matrix[k * value_width + v] * decay + update[v] * key[k];
      matrix[k * value_width + v] = entry;
      sum[v] += entry * query[k];
    }
  for (int v = 0; v < count; v++) output[v] = sum[v];
}

// queries, keys:      [rows, heads, key_size]
// values, outputs:    [rows, heads, value size]
// log_decays, betas:  [rows, heads]
// states:             [rows, heads, key_size, value size], with `state_stride` floats from one row to the next
void delta_rule_step(const float *queries, const float *keys, const vector *values, const float *log_decays,
                     const float *betas, float *states, vector *outputs, size rows, size heads, size key_size,
                     size value_width, size state_stride, int threads) {
#pragma omp parallel for num_threads(threads)
  for (size i = 0; i < rows * heads; i++) {
    vector *matrix = (vector *)(states + i / heads * state_stride) + i % heads * key_size * value_width;
    const float decay = expf(log_decays[i]);
#define UPDATE_COLUMNS(count)                                                                                       \
  for (; column + count <= value_width; column += count)                                                            \
  update_columns(count, queries + i * key_size, keys + i * key_size, values + i * value_width + column, decay,      \
                 betas[i], matrix + column, key_size, value_width, outputs + i * value_width + column)
    size column = 0;
    UPDATE_COLUMNS(8);
    UPDATE_COLUMNS(1);
#undef UPDATE_COLUMNS
  }
}
