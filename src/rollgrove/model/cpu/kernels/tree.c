// Attention over a prefix tree, forward and backward, in the style of FlashAttention. No mask is stored, and no key is
// copied. A prefix tree packs sequences in depth-first order, so that a shared prefix appears once. `ends` has the
// index just past each token's subtree, and `positions` has each token's position in its sequence.
//
// The queries of a KV head are processed in blocks. Each query has its own SIMD lane, so the softmax never sums across
// the lanes of a vector. Each block goes through the keys that it can see, one chunk at a time.

#include "vectors.h"

// A tile of three vectors of queries by four keys (or four head dimensions) keeps twelve sums in registers.
enum { BLOCK_VECTORS = 3, BLOCK_QUERIES = BLOCK_VECTORS * LANES, TILE_ROWS = 4, CHUNK_KEYS = 64 };
#define UNROLLED(index, count) _Pragma("GCC unroll 4") for (int index = 0; index < count; index++)

// One float for each query of a block.
typedef vector PerQuery[BLOCK_VECTORS];

// This must match `_TreeArguments` in __init__.py.
typedef struct {
  const float *queries;             // [tokens, heads, key_size]
  const float *keys, *values;       // [kv_heads, tokens, key_size or value_size]
  float *outputs;                   // [tokens, heads, value_size]
  float *lse;                       // [tokens, heads]: the log-sum-exp of each query's scores
  const int32_t *ends, *positions;  // [tokens]
  size tokens, kv_heads, queries_per_kv, key_size, value_size, window;
  float scale;
} TreeArguments;

// A block of queries of one KV head. Lanes from `count` on repeat the last query.
typedef struct {
  size rows[BLOCK_QUERIES];  // each query's row in `queries`, viewed as [tokens * heads, key_size]
  size count;
  int32_t tokens[BLOCK_QUERIES];  // each query's index in the tree
  int32_t positions[BLOCK_QUERIES];
  int32_t min_position;
  size next_key;  // the first key that `next_chunk` has not looked at yet
} QueryBlock;

// Return the block that starts at query number `first` of a KV head.
static QueryBlock make_block(const TreeArguments *args, size head, size first) {
  QueryBlock block = {.count = min_size(BLOCK_QUERIES, args->tokens * args->queries_per_kv - first),
                      .min_position = INT32_MAX};
  for (size lane = 0; lane < BLOCK_QUERIES; lane++) {
    const size query = first + min_size(lane, block.count - 1);
    const size token = query / args->queries_per_kv;
    block.rows[lane] = (token * args->kv_heads + head) * args->queries_per_kv + query % args->queries_per_kv;
    block.tokens[lane] = token;
    block.positions[lane] = args->positions[token];
    block.min_position = min_size(block.min_position, args->positions[token]);
  }
  return block;
}

// Write the indices of the next keys that any query of the block may see to `keys`, and return their number.
// Those are the ancestors of the block's first token, and then the block's own tokens.
static size next_chunk(const TreeArguments *args, QueryBlock *block, size keys[CHUNK_KEYS]) {
  size count = 0;
  size key = block->next_key;
  while (count < CHUNK_KEYS && key <= block->tokens[BLOCK_QUERIES - 1])
    if (args->ends[key] <= block->tokens[0]) key = args->ends[key];  // skip a subtree that ends before the block
    else if (args->positions[key++] + args->window > block->min_position) keys[count++] = key - 1;
  for (size padding = count; padding % TILE_ROWS; padding++) keys[padding] = keys[count - 1];
  block->next_key = key;
  return count;
}

// Set columns[d] to element d of each query's row of `rows`, times `factor`.
static void load_transposed(const QueryBlock *block, const float *rows, size width, float factor, PerQuery *columns) {
  for (size lane = 0; lane < BLOCK_QUERIES; lane++)
    for (size d = 0; d < width; d++) ((float *)columns[d])[lane] = rows[block->rows[lane] * width + d] * factor;
}

// Do the reverse of `load_transposed`.
static void store_transposed(const QueryBlock *block, const PerQuery *columns, size width, float factor, float *rows) {
  for (size lane = 0; lane < block->count; lane++)
    for (size d = 0; d < width; d++) rows[block->rows[lane] * width + d] = ((float *)columns[d])[lane] * factor;
}

// Add an outer product: sum[r] += column * scalar, for each r of a tile. `scalar` is an expression in r.
// Without the barrier gcc loads all the scalars first, which pushes the sums out of their registers.
#define ADD_OUTER(sum, column, scalar)                            \
  do {                                                            \
    const PerQuery loaded = {column[0], column[1], column[2]};    \
    UNROLLED(r, TILE_ROWS) {                                      \
      const float factor = scalar;                                \
      UNROLLED(v, BLOCK_VECTORS) sum[r][v] += loaded[v] * factor; \
      __asm__ volatile("" ::: "memory");                          \
    }                                                             \
  } while (0)

// Set result[i] to the sum over d of states[keys[i]][d] × columns[d], as in Q @ K.T.
static void dot_with_keys(const float *states, const size *keys, size count, const PerQuery *columns, size width,
                          PerQuery *result) {
  for (size i = 0; i < count; i += TILE_ROWS) {
    const float *rows[TILE_ROWS];
    PerQuery sum[TILE_ROWS] = {0};
    UNROLLED(r, TILE_ROWS) rows[r] = states + keys[i + r] * width;
    for (size d = 0; d < width; d++) ADD_OUTER(sum, columns[d], rows[r][d]);
    UNROLLED(r, TILE_ROWS) UNROLLED(v, BLOCK_VECTORS) result[i + r][v] = sum[r][v];
  }
}

// Add to columns[d] the sum over i of states[keys[i]][d] × weights[i], as in P @ V.
static void add_weighted_sum(const float *states, const size *keys, size count, const PerQuery *weights, size width,
                             PerQuery *columns) {
  for (size d = 0; d < width; d += TILE_ROWS) {
    PerQuery sum[TILE_ROWS] = {0};
    for (size i = 0; i < count; i++) {
      const float *row = states + keys[i] * width + d;
      ADD_OUTER(sum, weights[i], row[r]);
    }
    UNROLLED(r, TILE_ROWS) UNROLLED(v, BLOCK_VECTORS) columns[d + r][v] += sum[r][v];
  }
}

// Do `scatter_add` for up to TILE_ROWS keys, and `num_vectors` vectors of each row.
INLINE void scatter_add_tile(const int num_vectors, const QueryBlock *block, const float *rows, size width,
                             const PerQuery *weights, const size *keys, size count, float *states) {
  PerQuery sum[TILE_ROWS] = {0};
  for (size lane = 0; lane < block->count; lane++) {
    const vector *row = (const vector *)(rows + block->rows[lane] * width);
    UNROLLED(r, TILE_ROWS) UNROLLED(v, num_vectors) sum[r][v] += row[v] * ((const float *)weights[r])[lane];
  }
  UNROLLED(r, TILE_ROWS)
    if (r < count) UNROLLED(v, num_vectors) ((vector *)(states + keys[r] * width))[v] += sum[r][v];
}

// Add to states[keys[i]] the sum over the queries of weights[i][query] × that query's row, as in P.T @ dO.
static void scatter_add(const QueryBlock *block, const float *rows, size width, const PerQuery *weights,
                        const size *keys, size count, float *states) {
  for (size i = 0; i < count; i += TILE_ROWS) {
    size d = 0;
    for (; d + 2 * LANES <= width; d += 2 * LANES)
      scatter_add_tile(2, block, rows + d, width, weights + i, keys + i, count - i, states + d);
    if (d < width) scatter_add_tile(1, block, rows + d, width, weights + i, keys + i, count - i, states + d);
  }
}

// Choose each lane from one of two vectors, as torch.where does.
INLINE vector where(int_vector condition, vector if_true, vector if_false) {
  return (vector)(((int_vector)if_true & condition) | ((int_vector)if_false & ~condition));
}

// Set a score to -inf unless its key is the query itself or one of its ancestors, within the sliding window.
static void apply_mask(const TreeArguments *args, const QueryBlock *block, const size *keys, size count,
                       PerQuery *scores) {
  const int_vector *tokens = (const int_vector *)block->tokens;
  const int_vector *positions = (const int_vector *)block->positions;
  for (size i = 0; i < count; i++) {
    const int32_t key = keys[i];
    const int32_t subtree_end = args->ends[key];
    const int32_t window_end = args->positions[key] + args->window;
    UNROLLED(v, BLOCK_VECTORS) {
      const int_vector visible = (tokens[v] >= key) & (tokens[v] < subtree_end) & (positions[v] < window_end);
      scores[i][v] = where(visible, scores[i][v], (vector){0} - INFINITY);
    }
  }
}

// Compute `outputs` and `lse`, with an online softmax.
void tree_forward(const TreeArguments *args, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
  for (size head = 0; head < args->kv_heads; head++)
    for (size first = 0; first < args->tokens * args->queries_per_kv; first += BLOCK_QUERIES) {
      const size head_start = head * args->tokens;
      QueryBlock block = make_block(args, head, first);
      PerQuery query[args->key_size], output[args->value_size], scores[CHUNK_KEYS], max_score, sum_exp = {0};
      load_transposed(&block, args->queries, args->key_size, args->scale, query);
      memset(output, 0, sizeof output);
      // Not -inf, which would give NaN for a query that sees no key of the first chunk.
      UNROLLED(v, BLOCK_VECTORS) max_score[v] = (vector){0} - 1e30f;

      for (size keys[CHUNK_KEYS], count; (count = next_chunk(args, &block, keys));) {
        dot_with_keys(args->keys + head_start * args->key_size, keys, count, query, args->key_size, scores);
        apply_mask(args, &block, keys, count, scores);
        for (int v = 0; v < BLOCK_VECTORS; v++) {
          vector new_max = max_score[v];
          vector chunk_sum = {0};
          for (size i = 0; i < count; i++) new_max = where(scores[i][v] > new_max, scores[i][v], new_max);
          for (size i = 0; i < count; i++) chunk_sum += scores[i][v] = vector_exp(scores[i][v] - new_max);
          const vector rescale = vector_exp(max_score[v] - new_max);
          for (size d = 0; d < args->value_size; d++) output[d][v] *= rescale;
          sum_exp[v] = sum_exp[v] * rescale + chunk_sum;
          max_score[v] = new_max;
        }
        add_weighted_sum(args->values + head_start * args->value_size, keys, count, scores, args->value_size, output);
      }

      for (size d = 0; d < args->value_size; d++) UNROLLED(v, BLOCK_VECTORS) output[d][v] /= sum_exp[v];
      store_transposed(&block, output, args->value_size, 1, args->outputs);
      for (size lane = 0; lane < block.count; lane++)
        args->lse[block.rows[lane]] = ((float *)max_score)[lane] + logf(((float *)sum_exp)[lane]);
    }
}

// Compute the gradients of the queries, keys and values.
//
// The blocks of a KV head are divided among `splits` tasks, in turn. `key_grads` and `value_grads` are zeros of shape
// [splits, kv_heads, tokens, head size], so no two threads add to the same memory. The caller sums over the splits.
void tree_backward(const TreeArguments *args, const float *output_grads, float *query_grads, float *key_grads,
                   float *value_grads, size splits, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
  for (size split = 0; split < splits; split++)
    for (size head = 0; head < args->kv_heads; head++)
      for (size first = split * BLOCK_QUERIES; first < args->tokens * args->queries_per_kv;
           first += splits * BLOCK_QUERIES) {
        const size head_start = head * args->tokens;
        const size grad_start = split * args->kv_heads * args->tokens + head_start;
        const size key_size = args->key_size;
        const size value_size = args->value_size;
        const float *head_keys = args->keys + head_start * key_size;
        QueryBlock block = make_block(args, head, first);
        PerQuery query[key_size], query_grad[key_size], output[value_size], output_grad[value_size];
        PerQuery weights[CHUNK_KEYS], score_grads[CHUNK_KEYS], lse[1], delta = {0};
        load_transposed(&block, args->queries, key_size, args->scale, query);
        load_transposed(&block, args->outputs, value_size, 1, output);
        load_transposed(&block, output_grads, value_size, 1, output_grad);
        load_transposed(&block, args->lse, 1, 1, lse);
        memset(query_grad, 0, sizeof query_grad);
        // delta = output · output_grad, which the softmax's gradient subtracts for every key.
        for (size d = 0; d < value_size; d++) UNROLLED(v, BLOCK_VECTORS) delta[v] += output[d][v] * output_grad[d][v];

        for (size keys[CHUNK_KEYS], count; (count = next_chunk(args, &block, keys));) {
          // Recompute the attention weights, and get the gradient of the scores.
          dot_with_keys(head_keys, keys, count, query, key_size, weights);
          dot_with_keys(args->values + head_start * value_size, keys, count, output_grad, value_size, score_grads);
          apply_mask(args, &block, keys, count, weights);
          for (size i = 0; i < count; i++) UNROLLED(v, BLOCK_VECTORS) {
              weights[i][v] = vector_exp(weights[i][v] - lse[0][v]);
              score_grads[i][v] = weights[i][v] * (score_grads[i][v] - delta[v]) * args->scale;
            }

          add_weighted_sum(head_keys, keys, count, score_grads, key_size, query_grad);
          scatter_add(&block, args->queries, key_size, score_grads, keys, count, key_grads + grad_start * key_size);
          scatter_add(&block, output_grads, value_size, weights, keys, count, value_grads + grad_start * value_size);
        }
        store_transposed(&block, query_grad, key_size, 1, query_grads);
      }
}
