// Attention in a decode step, over the cache where it lies.

#include "vectors.h"

INLINE float total(vector parts) {
  typedef float quarter __attribute__((vector_size(16), aligned(4), may_alias));
  quarter sum = *(quarter *)&parts;
  for (int at = 1; at < LANES / 4; at++) sum += ((quarter *)&parts)[at];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// A run of cached tokens that a row attends to.
typedef struct {
  const vector *keys, *values;
  size length;
} Run;

// `count` vectors of the output, from the weighted values.
INLINE void mix(const int count, const Run runs[2], const float *weights, size width, size at, vector *output) {
  vector sum[8] = {0};
  for (int part = 0; part < 2; part++)
    for (size token = 0; token < runs[part].length; token++, weights++)
      for (int v = 0; v < count; v++) sum[v] += runs[part].values[token * width + at + v] * *weights;
  for (int v = 0; v < count; v++) output[at + v] = sum[v];
}

// One query over both runs. Head sizes are in vectors, and `scores` has room for the tokens and one vector more.
INLINE void attend_one(const size key_width, const vector *query, const Run runs[2], size value_width, float scale,
                       float softcap, float *scores, vector *output) {
  size length = 0;
  float highest = -INFINITY;
  for (int part = 0; part < 2; part++)
    for (size token = 0; token < runs[part].length; token++) {
      vector sum = {0};
      for (size v = 0; v < key_width; v++) sum += query[v] * runs[part].keys[token * key_width + v];
      const float score = scores[length++] = total(sum) * scale;
      highest = score > highest ? score : highest;
    }
  if (softcap) {
    for (size at = 0; at < length; at++) scores[at] = tanhf(scores[at] / softcap) * softcap;
    highest = tanhf(highest / softcap) * softcap;
  }
  vector mass = {0};
  for (int lane = 0; lane < LANES; lane++) scores[length + lane] = -INFINITY;
  for (size at = 0; at < length; at += LANES)
    mass += *(vector *)(scores + at) = exponential(*(vector *)(scores + at) - highest);
  size at = 0;
  for (; at + 8 <= value_width; at += 8) mix(8, runs, scores, value_width, at, output);
  for (; at + 4 <= value_width; at += 4) mix(4, runs, scores, value_width, at, output);
  for (; at < value_width; at++) mix(1, runs, scores, value_width, at, output);
  for (at = 0; at < value_width; at++) output[at] /= total(mass);
}

// Stores each row's new key and value in its reply, and attends to its prompt and its reply.
// The caches are [sequences, key heads, room, head size]. `rows_table` has three lines: each row's prompt slot, that
// prompt's length, and the tokens of its reply that are cached. `scratch` has a line of `longest` for each thread.
void attend(const vector *queries, const vector *new_keys, const vector *new_values, const vector *prompt_keys,
            const vector *prompt_values, vector *reply_keys, vector *reply_values, const size *rows_table,
            vector *outputs, float *scratch, size rows, size key_heads, size group, size key_width, size value_width,
            size prompt_room, size reply_room, size longest, size window, float scale, float softcap, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic, 2) num_threads(threads)
  for (size head = 0; head < key_heads; head++)
    for (size row = 0; row < rows; row++) {
      const size slot = rows_table[row], prompt = rows_table[rows + row], cached = rows_table[2 * rows + row];
      const size own = row * key_heads + head, place = own * reply_room + cached;
      memcpy(reply_keys + place * key_width, new_keys + own * key_width, key_width * sizeof(vector));
      memcpy(reply_values + place * value_width, new_values + own * value_width, value_width * sizeof(vector));
      const size hidden = window && prompt + cached >= window ? prompt + cached + 1 - window : 0;
      const size skipped = least(hidden, prompt), second = own * reply_room + hidden - skipped;
      const size first = (slot * key_heads + head) * prompt_room + skipped;
      const Run runs[2] = {
          {prompt_keys + first * key_width, prompt_values + first * value_width, prompt - skipped},
          {reply_keys + second * key_width, reply_values + second * value_width, cached + 1 - (hidden - skipped)},
      };
      float *scores = scratch + omp_get_thread_num() * longest;
      for (size query = own * group; query < (own + 1) * group; query++) {
        const vector *asked = queries + query * key_width;
        vector *output = outputs + query * value_width;
        // The usual head size gets a copy of its own, with the loops unrolled.
        if (key_width == 64 / LANES) attend_one(64 / LANES, asked, runs, value_width, scale, softcap, scores, output);
        else attend_one(key_width, asked, runs, value_width, scale, softcap, scores, output);
      }
    }
}
