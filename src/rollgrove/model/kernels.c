// The two parts of a decode step that libraries serve badly on a CPU. kernels.py builds and calls them.
// All is fp32 and row-major, and each result is summed in an order that no other row of the batch changes.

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
// With two vectors of inputs, this many rows of weights keep twelve sums in registers.
#define TILE 6
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int64_t size;

int lanes(void) { return LANES; }

INLINE size least(size a, size b) { return a < b ? a : b; }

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

// e^x for x <= 0, to the last bit or two: a power of two, times Taylor's series of the rest.
INLINE vector exponential(vector x) {
  const integers whole = __builtin_convertvector(x * 1.44269504f - 0.5f, integers), in_range = ~(x < -87.0f);
  const vector n = __builtin_convertvector(whole, vector), rest = x - n * 0.693359375f + n * 2.12194440e-4f;
  vector series = 1 + rest * (1.0f / 7);
  for (int order = 6; order > 0; order--) series = 1 + rest * (1.0f / order) * series;
  return (vector)((integers)(series * (vector)((whole + 127) << 23)) & in_range);
}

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
