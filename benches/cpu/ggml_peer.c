// Times one MoE expert layer as a ggml CPU graph: gate, up, SwiGLU, down, weighted sum.
//
//   ggml_peer FORMAT HIDDEN INTERMEDIATE EXPERTS TOP_K THREADS FOOTPRINT_MIB plain|repacked
//
// Speaks the protocol of steps.py. It ends without a word if that buffer type cannot run the format.
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <time.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml.h"

#define MIB ((size_t)1 << 20)
enum { GATE, UP, DOWN, MATRICES };
// Quantizing gigabytes takes minutes, so each matrix draws its rows from POOL_ROWS quantized
// ones and the layers repeat MODELS different experts. Every copy has its own address.
enum { POOL_ROWS = 61, MODELS = 3 };
enum { WARMUP_STEPS = 1, MIN_STEPS = 2, MAX_STEPS = 2000, TURN_US = 60000 };

typedef struct {
    enum ggml_type type;
    int hidden, intermediate, experts, top_k, threads, layers;
} Case;

typedef struct {
    int rows, columns;
    size_t row_bytes, expert_bytes;
    char *pool;                  // POOL_ROWS quantized rows
    struct ggml_tensor *models;  // MODELS experts in the buffer type's own layout
    char *bank;                  // [layers][experts] copies of them
} Matrix;

typedef struct {
    struct ggml_tensor *weights[MATRICES], *x, *ids, *route_weights, *y;
    struct ggml_cgraph *graph;
} Layer;

static Case c;
static Matrix matrices[MATRICES];
static int cpus[CPU_SETSIZE];

static void fail(const char *message) {
    fprintf(stderr, "ggml_peer: %s\n", message);
    exit(1);
}

static void *allocate(size_t bytes) {
    bytes = GGML_PAD(bytes + 1, 2 * MIB);
    void *memory = aligned_alloc(2 * MIB, bytes);
    if (!memory) fail("out of memory");
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static double now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

// Magnitude in [scale / 8, scale), either sign.
static float random_value(float scale) { return (lrand48() & 1 ? scale : -scale) * (0.125 + 0.875 * drand48()); }

static int pool_row(int matrix, int expert, int row) {
    return ((uint32_t)((row * MATRICES + matrix) * MODELS + expert % MODELS) * 2654435761u >> 8) % POOL_ROWS;
}

// Setting up a codebook's quantizer takes many seconds, so the rows are kept in a file beside the program.
static void quantize_pool(Matrix *m, const char *program) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s.%td.%d.rows", program, ggml_type_name(c.type), m - matrices, m->columns);
    m->pool = allocate(POOL_ROWS * m->row_bytes);
    FILE *file = fopen(path, "rb");
    bool known = file && fread(m->pool, m->row_bytes, POOL_ROWS, file) == POOL_ROWS;
    if (file) fclose(file);
    if (known) return;

    float *values = allocate(sizeof(float) * POOL_ROWS * m->columns);
    float *importance = allocate(sizeof(float) * m->columns);
    for (int i = 0; i < POOL_ROWS * m->columns; i++) values[i] = random_value(2 / sqrtf(m->columns));
    for (int i = 0; i < m->columns; i++) importance[i] = 1;
    ggml_quantize_chunk(c.type, values, m->pool, 0, POOL_ROWS, m->columns, importance);
    free(values);
    free(importance);
    if (ggml_type_name(c.type)[0] == 'i' && (file = fopen(path, "wbx"))) {
        fwrite(m->pool, m->row_bytes, POOL_ROWS, file);
        fclose(file);
    }
}

// Puts the model experts into a buffer of this type; false if mul_mat_id cannot run from it.
static bool load_models(struct ggml_context *ctx, ggml_backend_buffer_type_t buffer_type, int matrix) {
    Matrix *m = &matrices[matrix];
    m->models = ggml_new_tensor_3d(ctx, c.type, m->columns, m->rows, MODELS);
    size_t bytes = ggml_nbytes(m->models);
    if (ggml_backend_buft_get_alloc_size(buffer_type, m->models) != bytes) return false;
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(buffer_type, bytes);
    ggml_backend_tensor_alloc(buffer, m->models, ggml_backend_buffer_get_base(buffer));
    struct ggml_tensor *x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, m->columns, 1, 1);
    struct ggml_tensor *probe = ggml_mul_mat_id(ctx, m->models, x, ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 1, 1));
    if (!ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), probe)) return false;

    char *rows = allocate(bytes);
    for (int r = 0; r < MODELS * m->rows; r++)
        memcpy(rows + r * m->row_bytes, m->pool + pool_row(matrix, r / m->rows, r % m->rows) * m->row_bytes,
               m->row_bytes);
    ggml_backend_tensor_set(m->models, rows, 0, bytes);
    free(rows);
    return true;
}

static void *fill_share(void *argument) {
    int index = (int)(intptr_t)argument;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpus[index], &one);
    sched_setaffinity(0, sizeof one, &one);
    int total = c.layers * c.experts;
    for (Matrix *m = matrices; m < matrices + MATRICES; m++)
        for (int e = total * index / c.threads; e < total * (index + 1) / c.threads; e++)
            memcpy(m->bank + e * m->expert_bytes, (char *)m->models->data + e % c.experts % MODELS * m->expert_bytes,
                   m->expert_bytes);
    return NULL;
}

static void fill_banks(void) {
    pthread_t workers[CPU_SETSIZE];
    for (intptr_t i = 0; i < c.threads; i++)
        if (pthread_create(&workers[i], NULL, fill_share, (void *)i)) fail("cannot start a thread");
    for (int i = 0; i < c.threads; i++) pthread_join(workers[i], NULL);
}

static Layer build_layer(struct ggml_context *ctx, int batch) {
    Layer l;
    for (int i = 0; i < MATRICES; i++) {
        const Matrix *m = &matrices[i];
        l.weights[i] = ggml_new_tensor_3d(ctx, m->models->type, m->columns, m->rows, c.experts);
        l.weights[i]->buffer = m->models->buffer;
        l.weights[i]->extra = m->models->extra;
        l.weights[i]->data = m->bank;
    }
    l.x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, c.hidden, 1, batch);
    l.ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, c.top_k, batch);
    l.route_weights = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 1, c.top_k, batch);
    struct ggml_tensor *gate = ggml_mul_mat_id(ctx, l.weights[GATE], l.x, l.ids);
    struct ggml_tensor *up = ggml_mul_mat_id(ctx, l.weights[UP], l.x, l.ids);
    struct ggml_tensor *down = ggml_mul_mat_id(ctx, l.weights[DOWN], ggml_swiglu_split(ctx, gate, up), l.ids);
    struct ggml_tensor *weighted = ggml_mul(ctx, down, l.route_weights);
    l.graph = ggml_new_graph(ctx);
    l.y = NULL;
    for (int k = 0; k < c.top_k; k++) {
        struct ggml_tensor *route = ggml_view_2d(ctx, weighted, c.hidden, batch, weighted->nb[2], k * weighted->nb[1]);
        ggml_build_forward_expand(l.graph, route);
        l.y = l.y ? ggml_add(ctx, l.y, route) : route;
    }
    ggml_build_forward_expand(l.graph, l.y);
    return l;
}

// Draws top_k different experts per token.
static void draw_routes(int32_t *ids, int batch) {
    int last_token[c.experts];
    memset(last_token, -1, sizeof last_token);
    for (int i = 0; i < batch * c.top_k; i++) {
        do ids[i] = lrand48() % c.experts;
        while (last_token[ids[i]] == i / c.top_k);
        last_token[ids[i]] = i / c.top_k;
    }
}

static void pool_dots(int matrix, const float *input, float *dots) {
    const Matrix *m = &matrices[matrix];
    float row[m->columns];
    for (int r = 0; r < POOL_ROWS; r++) {
        ggml_get_type_traits(c.type)->to_float(m->pool + r * m->row_bytes, row, m->columns);
        dots[r] = 0;
        for (int i = 0; i < m->columns; i++) dots[r] += row[i] * input[i];
    }
}

// Relative L2 error of the first token against float arithmetic on the dequantized weights.
static double relative_error(const Layer *l) {
    float gate[POOL_ROWS], up[POOL_ROWS], down[POOL_ROWS], inner[c.intermediate], expected[c.hidden];
    memset(expected, 0, sizeof expected);
    pool_dots(GATE, l->x->data, gate);
    pool_dots(UP, l->x->data, up);
    for (int k = 0; k < c.top_k; k++) {
        int expert = ((int32_t *)l->ids->data)[k];
        for (int i = 0; i < c.intermediate; i++) {
            float g = gate[pool_row(GATE, expert, i)];
            inner[i] = g / (1 + expf(-g)) * up[pool_row(UP, expert, i)];
        }
        pool_dots(DOWN, inner, down);
        for (int h = 0; h < c.hidden; h++)
            expected[h] += ((float *)l->route_weights->data)[k] * down[pool_row(DOWN, expert, h)];
    }
    double error = 0, norm = 0;
    for (int h = 0; h < c.hidden; h++) {
        error += pow(((float *)l->y->data)[h] - expected[h], 2);
        norm += pow(expected[h], 2);
    }
    return sqrt(error / norm);
}

static void time_batch(struct ggml_threadpool *pool, int batch) {
    static double times[MAX_STEPS];
    static int step;
    struct ggml_context *ctx = ggml_init((struct ggml_init_params){.mem_size = 4 * MIB, .no_alloc = true});
    Layer l = build_layer(ctx, batch);
    struct ggml_tensor *kept[] = {l.x, l.ids, l.route_weights, l.y};
    for (int i = 0; i < 3; i++) ggml_set_input(kept[i]);
    for (int i = 0; i < 4; i++) ggml_set_output(kept[i]);
    ggml_gallocr_t scratch = ggml_gallocr_new(ggml_backend_cpu_buffer_type());
    if (!ggml_gallocr_alloc_graph(scratch, l.graph)) fail("cannot allocate the graph");
    for (int i = 0; i < batch * c.hidden; i++) ((float *)l.x->data)[i] = random_value(2);
    for (int i = 0; i < batch * c.top_k; i++) ((float *)l.route_weights->data)[i] = (0.5 + drand48()) / c.top_k;
    struct ggml_cplan plan = ggml_graph_plan(l.graph, c.threads, pool);
    plan.work_data = allocate(plan.work_size);

    int count = -WARMUP_STEPS;
    for (double spent = 0; count < MAX_STEPS && (count < MIN_STEPS || spent < TURN_US); count++, step++) {
        draw_routes(l.ids->data, batch);
        for (int i = 0; i < MATRICES; i++)
            l.weights[i]->data = matrices[i].bank + step % c.layers * c.experts * matrices[i].expert_bytes;
        double begin = now_us();
        if (ggml_graph_compute(l.graph, &plan) != GGML_STATUS_SUCCESS) fail("the graph failed");
        double elapsed = now_us() - begin;
        if (count >= 0) spent += times[count] = elapsed;
    }
    if (!(relative_error(&l) < 0.1)) fail("the output is wrong");
    printf("%.1f\n", median(times, count));
    fflush(stdout);
    free(plan.work_data);
    ggml_gallocr_free(scratch);
    ggml_free(ctx);
}

static bool load(struct ggml_context *ctx, ggml_backend_buffer_type_t type) {
    return load_models(ctx, type, GATE) && load_models(ctx, type, UP) && load_models(ctx, type, DOWN);
}

// Loads into the first of the CPU's extra buffer types that can run the format, as llama.cpp does.
static bool load_repacked(struct ggml_context *ctx) {
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    ggml_backend_dev_get_extra_bufts_t extra_types =
        (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t *type = extra_types(ggml_backend_reg_dev_get(cpu, 0)); *type; type++)
        if (load(ctx, *type)) return true;
    return false;
}

static void serve(void) {
    struct ggml_threadpool_params params = ggml_threadpool_params_default(c.threads);
    params.strict_cpu = true;
    params.poll = 100;
    for (int i = 0; i < c.threads; i++) params.cpumask[cpus[i]] = true;
    struct ggml_threadpool *pool = ggml_threadpool_new(&params);
    puts("ready");
    fflush(stdout);
    for (int batch; scanf("%d", &batch) == 1;) time_batch(pool, batch);
    ggml_threadpool_free(pool);
}

static enum ggml_type parse_type(const char *name) {
    for (int t = 0; t < GGML_TYPE_COUNT; t++)
        if (ggml_type_name(t) && !strcasecmp(ggml_type_name(t), name)) return t;
    fail("unknown format");
    return GGML_TYPE_COUNT;
}

int main(int argc, char **argv) {
    if (argc != 9) fail("usage: FORMAT HIDDEN INTERMEDIATE EXPERTS TOP_K THREADS FOOTPRINT_MIB plain|repacked");
    for (int i = 2; i < 8; i++)
        if (atoi(argv[i]) < 1) fail("every number must be positive");
    c = (Case){parse_type(argv[1]), atoi(argv[2]), atoi(argv[3]), atoi(argv[4]), atoi(argv[5]), atoi(argv[6]), 0};
    if (c.top_k > c.experts) fail("TOP_K exceeds EXPERTS");
    if (c.hidden % ggml_blck_size(c.type) || c.intermediate % ggml_blck_size(c.type)) return 0;
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    if (c.threads > CPU_COUNT(&allowed)) fail("more threads than CPUs");
    for (int cpu = 0, n = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) cpus[n++] = cpu;

    size_t layer_bytes = MATRICES * ggml_row_size(c.type, c.hidden) * c.intermediate * c.experts;
    c.layers = (atol(argv[7]) * MIB + layer_bytes - 1) / layer_bytes;
    for (int i = 0; i < MATRICES; i++) {
        Matrix *m = &matrices[i];
        m->rows = i == DOWN ? c.hidden : c.intermediate;
        m->columns = i == DOWN ? c.intermediate : c.hidden;
        m->row_bytes = ggml_row_size(c.type, m->columns);
        m->expert_bytes = m->rows * m->row_bytes;
        m->bank = allocate(m->expert_bytes * c.experts * c.layers);
        quantize_pool(m, argv[0]);
    }
    struct ggml_context *ctx = ggml_init((struct ggml_init_params){.mem_size = MIB, .no_alloc = true});
    if (strcmp(argv[8], "plain") ? load_repacked(ctx) : load(ctx, ggml_backend_cpu_buffer_type())) {
        fill_banks();
        serve();
    }
    return 0;
}
