// Attention in a decode step. It reads the KV cache in place, without copying any keys or values.
//
// A row is one sequence that is being decoded. Its prompt slot is the index of its prompt in the cache.
// `key_width` and `value_width` are head sizes, counted in SIMD vectors.

#include "vectors.h"

// Return the sum of a vector's lanes.
INLINE float sum_lanes(vector parts) {
  typedef float float4 __attribute__((vector_size(16), aligned(4), may_alias));
  float4 sum = *(float4 *)&parts;
  for (int i = 1; i < LANES / 4; i++) sum += ((float4 *)&parts)[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Consecutive tokens in the KV cache. A query attends to two spans: its prompt and its completion.
typedef struct {
  const vector *keys, *values;
  size length;
} Span;

// Compute `count` (at most 8) vectors of the output, from vector `offset` on, as the weighted sum of the values.
INLINE void sum_values(const int count, const Span spans[2], const float *weights, size value_width, size offset,
                       vector *output) {
  vector sum[8] = {0};
  for (int span = 0; span < 2; span++)
    for (size token = 0; token < spans[span].length; token++, weights++)
      for (int v = 0; v < count; v++) sum[v] += spans[span].values[token * value_width + offset + v] * *weights;
  for (int v = 0; v < count; v++) output[offset + v] = sum[v];
}

// Compute attention for one query head. `scores` must have room for the tokens of both spans, plus one vector.
INLINE void attend_one(const size key_width, const vector *query, const Span spans[2], size value_width, float scale,
                       float softcap, float sink, float *scores, vector *output) {
  // Compute the scores.
  size length = 0;
  float max_score = -INFINITY;
  for (int span = 0; span < 2; span++)
    for (size token = 0; token < spans[span].length; token++) {
      vector sum = {0};
      for (size v = 0; v < key_width; v++) sum += query[v] * spans[span].keys[token * key_width + v];
      const float score = scores[length++] = sum_lanes(sum) * scale;
      max_score = score > max_score ? score : max_score;
    }
  if (softcap) {
    for (size i = 0; i < length; i++) scores[i] = tanhf(scores[i] / softcap) * softcap;
    max_score = tanhf(max_score / softcap) * softcap;
  }

  // Replace them by the softmax's numerators. The padding fills the last vector, and becomes 0.
  vector sum_exp = {0};
  for (int lane = 0; lane < LANES; lane++) scores[length + lane] = -INFINITY;
  for (size i = 0; i < length; i += LANES)
    sum_exp += *(vector *)(scores + i) = vector_exp(*(vector *)(scores + i) - max_score);

  // Sum the values, and divide by the softmax's denominator, of which the sink is one more term.
  const float denominator = sum_lanes(sum_exp) + expf(sink - max_score);
  size offset = 0;
  for (; offset + 8 <= value_width; offset += 8) sum_values(8, spans, scores, value_width, offset, output);
  for (; offset + 4 <= value_width; offset += 4) sum_values(4, spans, scores, value_width, offset, output);
  for (; offset < value_width; offset++) sum_values(1, spans, scores, value_width, offset, output);
  for (offset = 0; offset < value_width; offset++) output[offset] /= denominator;
}

// Append each row's new key and value to its completion, and attend to its prompt and its completion.
//
// queries, outputs:      [rows, kv_heads * queries_per_kv, head size]
// new_keys, new_values:  [rows, kv_heads, head size]
// prompt_*:              [slots, kv_heads, prompt_capacity, head size]
// completion_*:          [rows or more, kv_heads, completion_capacity, head size]
// row_table:             [3, rows], with each row's prompt slot, prompt length, and number of cached completion tokens
// scratch:               [threads, scratch_length]
// sinks:                 [kv_heads * queries_per_kv]
// A `window` or `softcap` of 0, or `sinks` of NULL, means that there is none.
void decode_attention(const vector *queries, const vector *new_keys, const vector *new_values,
                      const vector *prompt_keys, const vector *prompt_values, vector *completion_keys,
                      vector *completion_values, const size *row_table, vector *outputs, float *scratch,
                      const float *sinks, size rows, size kv_heads, size queries_per_kv, size key_width,
                      size value_width, size prompt_capacity, size completion_capacity, size scratch_length,
                      size window, float scale, float softcap, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic, 2) num_threads(threads)
  for (size head = 0; head < kv_heads; head++)
    for (size row = 0; row < rows; row++) {
      const size slot = row_table[row];
      const size prompt_length = row_table[rows + row];
      const size cached = row_table[2 * rows + row];
      const size row_head = row * kv_heads + head;

      const size new_token = row_head * completion_capacity + cached;
      memcpy(completion_keys + new_token * key_width, new_keys + row_head * key_width, key_width * sizeof(vector));
      memcpy(completion_values + new_token * value_width, new_values + row_head * value_width,
             value_width * sizeof(vector));

      // A sliding window skips the oldest tokens: first those of the prompt, and then those of the completion.
      const size skipped = window && prompt_length + cached >= window ? prompt_length + cached + 1 - window : 0;
      const size skipped_in_prompt = min_size(skipped, prompt_length);
      const size completion_start = row_head * completion_capacity + skipped - skipped_in_prompt;
      const size prompt_start = (slot * kv_heads + head) * prompt_capacity + skipped_in_prompt;
      const Span spans[2] = {
          {prompt_keys + prompt_start * key_width, prompt_values + prompt_start * value_width,
           prompt_length - skipped_in_prompt},
          {completion_keys + completion_start * key_width, completion_values + completion_start * value_width,
           cached + 1 - (skipped - skipped_in_prompt)},
      };

      float *scores = scratch + omp_get_thread_num() * scratch_length;
      for (size index = row_head * queries_per_kv; index < (row_head + 1) * queries_per_kv; index++) {
        const vector *query = queries + index * key_width;
        vector *output = outputs + index * value_width;
        const float sink = sinks ? sinks[index % (kv_heads * queries_per_kv)] : -INFINITY;
        // For the common head size of 64, the constant makes gcc compile a copy with unrolled loops.
        if (key_width == 64 / LANES)
          attend_one(64 / LANES, query, spans, value_width, scale, softcap, sink, scores, output);
        else attend_one(key_width, query, spans, value_width, scale, softcap, sink, scores, output);
      }
    }
}
