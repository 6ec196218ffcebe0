// Attention over a forest, forward and backward. No mask is stored, and no key is copied.
//
// The queries of a key head go through in panels, one to a lane, so that the softmax never sums across a vector. Each
// panel meets the keys that it can see a chunk at a time.

#include "vectors.h"

// Three vectors of queries and four keys keep twelve sums in registers.
enum { WIDE = 3, PANEL = WIDE * LANES, DEEP = 4, CHUNK = 64 };
#define EACH(index, count) _Pragma("GCC unroll 4") for (int index = 0; index < count; index++)

typedef vector Line[WIDE];

// Queries and outputs are [tokens, heads, head size], and keys and values [key heads, tokens, head size].
typedef struct {
  const float *queries, *keys, *values;
  float *outputs, *masses;
  const int32_t *ends, *positions;
  size tokens, key_heads, group, key_size, value_size, window;
  float scale;
} Problem;

typedef struct {
  size rows[PANEL], count;  // of the queries; spare lanes repeat the last
  int32_t tokens[PANEL], positions[PANEL], lowest;
  size next;  // the first key that no chunk has had yet
} Panel;

static Panel panel_at(const Problem *p, size head, size first) {
  Panel panel = {.count = least(PANEL, p->tokens * p->group - first), .lowest = INT32_MAX};
  for (size lane = 0; lane < PANEL; lane++) {
    const size query = first + least(lane, panel.count - 1), token = query / p->group;
    panel.rows[lane] = (token * p->key_heads + head) * p->group + query % p->group;
    panel.tokens[lane] = token, panel.positions[lane] = p->positions[token];
    panel.lowest = least(panel.lowest, p->positions[token]);
  }
  return panel;
}

// The next keys that some lane sees: ancestors of the first token, and then the panel's own. Returns how many.
static size next_chunk(const Problem *p, Panel *panel, size keys[CHUNK]) {
  size count = 0, key = panel->next;
  while (count < CHUNK && key <= panel->tokens[PANEL - 1])
    if (p->ends[key] <= panel->tokens[0]) key = p->ends[key];
    else if (p->positions[key++] + p->window > panel->lowest) keys[count++] = key - 1;
  for (size spare = count; spare % DEEP; spare++) keys[spare] = keys[count - 1];
  panel->next = key;
  return count;
}

// lines[d] gets entry d of each lane's row.
static void transpose(const Panel *panel, const float *rows, size width, float factor, Line *lines) {
  for (size lane = 0; lane < PANEL; lane++)
    for (size d = 0; d < width; d++) ((float *)lines[d])[lane] = rows[panel->rows[lane] * width + d] * factor;
}

static void transpose_back(const Panel *panel, const Line *lines, size width, float factor, float *rows) {
  for (size lane = 0; lane < panel->count; lane++)
    for (size d = 0; d < width; d++) rows[panel->rows[lane] * width + d] = ((float *)lines[d])[lane] * factor;
}

// Without the barrier all scalars are loaded first, and push the sums out of their registers.
#define ADD_OUTER(sum, line, scalar)                 \
  do {                                               \
    const Line held = {line[0], line[1], line[2]};   \
    EACH(r, DEEP) {                                  \
      const float factor = scalar;                   \
      EACH(v, WIDE) sum[r][v] += held[v] * factor;   \
      __asm__ volatile("" ::: "memory");             \
    }                                                \
  } while (0)

// result[i] = the sum over d of states[keys[i]][d] × lines[d]
static void dot(const float *states, const size *keys, size count, const Line *lines, size width, Line *result) {
  for (size i = 0; i < count; i += DEEP) {
    const float *rows[DEEP];
    Line sum[DEEP] = {0};
    EACH(r, DEEP) rows[r] = states + keys[i + r] * width;
    for (size d = 0; d < width; d++) ADD_OUTER(sum, lines[d], rows[r][d]);
    EACH(r, DEEP) EACH(v, WIDE) result[i + r][v] = sum[r][v];
  }
}

// lines[d] += the sum over i of states[keys[i]][d] × weights[i]
static void gather(const float *states, const size *keys, size count, const Line *weights, size width, Line *lines) {
  for (size d = 0; d < width; d += DEEP) {
    Line sum[DEEP] = {0};
    for (size i = 0; i < count; i++) {
      const float *row = states + keys[i] * width + d;
      ADD_OUTER(sum, weights[i], row[r]);
    }
    EACH(r, DEEP) EACH(v, WIDE) lines[d + r][v] += sum[r][v];
  }
}

INLINE void spread_tile(const int wide, const Panel *panel, const float *rows, size width, const Line *weights,
                        const size *keys, size count, float *states) {
  Line sum[DEEP] = {0};
  for (size lane = 0; lane < panel->count; lane++) {
    const vector *row = (const vector *)(rows + panel->rows[lane] * width);
    EACH(r, DEEP) EACH(v, wide) sum[r][v] += row[v] * ((const float *)weights[r])[lane];
  }
  EACH(r, DEEP) if (r < count) EACH(v, wide) ((vector *)(states + keys[r] * width))[v] += sum[r][v];
}

// states[keys[i]] += the sum over lanes of weights[i][lane] × that lane's row
static void spread(const Panel *panel, const float *rows, size width, const Line *weights, const size *keys, size count,
                   float *states) {
  for (size i = 0; i < count; i += DEEP) {
    size d = 0;
    for (; d + 2 * LANES <= width; d += 2 * LANES)
      spread_tile(2, panel, rows + d, width, weights + i, keys + i, count - i, states + d);
    if (d < width) spread_tile(1, panel, rows + d, width, weights + i, keys + i, count - i, states + d);
  }
}

INLINE vector choose(integers where, vector yes, vector no) {
  return (vector)(((integers)yes & where) | ((integers)no & ~where));
}

static void hide(const Problem *p, const Panel *panel, const size *keys, size count, Line *scores) {
  const integers *tokens = (const integers *)panel->tokens, *positions = (const integers *)panel->positions;
  for (size i = 0; i < count; i++) {
    const int32_t key = keys[i], end = p->ends[key], horizon = p->positions[key] + p->window;
    EACH(v, WIDE) {
      const integers visible = (tokens[v] >= key) & (tokens[v] < end) & (positions[v] < horizon);
      scores[i][v] = choose(visible, scores[i][v], (vector){0} - INFINITY);
    }
  }
}

// `masses` get the log of what each output was divided by.
void tree_forward(const Problem *p, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
  for (size head = 0; head < p->key_heads; head++)
    for (size first = 0; first < p->tokens * p->group; first += PANEL) {
      const size before = head * p->tokens;
      Panel panel = panel_at(p, head, first);
      Line query[p->key_size], output[p->value_size], scores[CHUNK], highest, mass = {0};
      transpose(&panel, p->queries, p->key_size, p->scale, query);
      memset(output, 0, sizeof output);
      EACH(v, WIDE) highest[v] = (vector){0} - 1e30f;  // finite, for a lane that sees nothing of a chunk
      for (size keys[CHUNK], count; (count = next_chunk(p, &panel, keys));) {
        dot(p->keys + before * p->key_size, keys, count, query, p->key_size, scores);
        hide(p, &panel, keys, count, scores);
        for (int v = 0; v < WIDE; v++) {
          vector top = highest[v], sum = {0};
          for (size i = 0; i < count; i++) top = choose(scores[i][v] > top, scores[i][v], top);
          for (size i = 0; i < count; i++) sum += scores[i][v] = exponential(scores[i][v] - top);
          const vector faded = exponential(highest[v] - top);
          for (size d = 0; d < p->value_size; d++) output[d][v] *= faded;
          mass[v] = mass[v] * faded + sum, highest[v] = top;
        }
        gather(p->values + before * p->value_size, keys, count, scores, p->value_size, output);
      }
      for (size d = 0; d < p->value_size; d++) EACH(v, WIDE) output[d][v] /= mass[v];
      transpose_back(&panel, output, p->value_size, 1, p->outputs);
      for (size lane = 0; lane < panel.count; lane++)
        p->masses[panel.rows[lane]] = ((float *)highest)[lane] + logf(((float *)mass)[lane]);
    }
}

// The panels of a key head take turns among `parts`. Each part adds to zeros of its own in `key_grads` and
// `value_grads`, which the caller sums.
void tree_backward(const Problem *p, const float *output_grads, float *query_grads, float *key_grads,
                   float *value_grads, size parts, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
  for (size part = 0; part < parts; part++)
    for (size head = 0; head < p->key_heads; head++)
      for (size first = part * PANEL; first < p->tokens * p->group; first += parts * PANEL) {
        const size before = head * p->tokens, own = part * p->key_heads * p->tokens + before;
        const size key_size = p->key_size, value_size = p->value_size;
        const float *head_keys = p->keys + before * key_size;
        Panel panel = panel_at(p, head, first);
        Line query[key_size], query_grad[key_size], output[value_size], output_grad[value_size];
        Line weights[CHUNK], slopes[CHUNK], mass[1], mean_slope = {0};
        transpose(&panel, p->queries, key_size, p->scale, query);
        transpose(&panel, p->outputs, value_size, 1, output);
        transpose(&panel, output_grads, value_size, 1, output_grad);
        transpose(&panel, p->masses, 1, 1, mass);
        memset(query_grad, 0, sizeof query_grad);
        for (size d = 0; d < value_size; d++) EACH(v, WIDE) mean_slope[v] += output[d][v] * output_grad[d][v];
        for (size keys[CHUNK], count; (count = next_chunk(p, &panel, keys));) {
          dot(head_keys, keys, count, query, key_size, weights);
          dot(p->values + before * value_size, keys, count, output_grad, value_size, slopes);
          hide(p, &panel, keys, count, weights);
          for (size i = 0; i < count; i++) EACH(v, WIDE) {
              weights[i][v] = exponential(weights[i][v] - mass[0][v]);
              slopes[i][v] = weights[i][v] * (slopes[i][v] - mean_slope[v]) * p->scale;
            }
          gather(head_keys, keys, count, slopes, key_size, query_grad);
          spread(&panel, p->queries, key_size, slopes, keys, count, key_grads + own * key_size);
          spread(&panel, output_grads, value_size, weights, keys, count, value_grads + own * value_size);
        }
        transpose_back(&panel, query_grad, key_size, 1, query_grads);
      }
}
