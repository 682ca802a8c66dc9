// Runs llama.cpp's library on seeded random tokens, for the tests and the benchmark. It knows nothing of ftgen.
//
//   driver MODEL [SETTING=NUMBER ...]       then commands on standard input, each answered by one line:
//
//   run BATCH STEPS SEED [FILE]   the seconds for so many batches from an empty context; FILE gets the last token's
//                                 logits of each. With several contexts, all run at once and FILE gets each one's
//   context                       adds a context
//   lora FILE                     gives the contexts an adapter
//   reload                        frees the model and loads it again
//   weights                       a checksum of the last weights that the callback has met, read as a program would
//   peak                          the most bytes that have been resident
//   locked                        the bytes that are locked in RAM
//   started                       how many threads the process has started
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "ggml-cpu.h"
#include "llama.h"

static std::map<std::string, double> settings = {
    {"threads", 2},   {"batch_threads", 0}, {"gpu_layers", 999}, {"cpu_moe", 0}, {"mmap", 1},
    {"cache_mib", 0}, {"cpu_share", 0},     {"callback", 0},     {"ubatch", 512}, {"warm_up", 0},
    {"pool", 1},      {"rpc_port", 0},      {"mlock", 0},        {"context_apart", 0},
};
static llama_model *model;
static std::vector<llama_context *> contexts;

static std::atomic<int> started;
static std::atomic<const ggml_tensor *> last_weights;

// Every library's call comes here first.
extern "C" int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
    static auto *next = (decltype(pthread_create) *)dlsym(RTLD_NEXT, "pthread_create");
    started++;
    return next(thread, attributes, run, argument);
}

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "driver: cannot %s\n", what);
    exit(1);
}

// Looks at the input of every expert product, as llama-imatrix does.
static bool inspect(ggml_tensor *node, bool asking, void *) {
    if (asking) return !strcmp(ggml_op_name(node->op), "MUL_MAT_ID");
    last_weights = node->src[0];
    std::vector<char> input(ggml_nbytes(node->src[1]));
    ggml_backend_tensor_get(node->src[1], input.data(), 0, input.size());
    return true;
}

// llama.cpp's own tools keep a pool of threads for each context, rather than one for each graph. Bindings
// such as llama-cpp-python do not.
static void attach_threads(llama_context *context, int threads) {
    auto *cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    auto *create = (decltype(ggml_threadpool_new) *)ggml_backend_reg_get_proc_address(cpu, "ggml_threadpool_new");
    auto parameters = ggml_threadpool_params_default(threads);
    llama_attach_threadpool(context, create(&parameters), nullptr);
}

// Older headers keep it private.
extern "C" void ggml_backend_register(ggml_backend_reg_t);

// llama.cpp takes the device of a ggml-rpc-server for a GPU.
static void add_remote_device(int port) {
    auto *add = ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
    auto address = "127.0.0.1:" + std::to_string(port);
    ggml_backend_register(((ggml_backend_reg_t (*)(const char *))add)(address.c_str()));
}

// Older versions route a warm-up to every expert.
static void set_warm_up(llama_context *context, bool on) {
#ifdef HAS_WARM_UP
    llama_set_warmup(context, on);
#endif
}

static void add_context() {
    auto parameters = llama_context_default_params();
    parameters.n_ctx = 1024;
    parameters.n_ubatch = settings["ubatch"];
    parameters.n_threads = settings["threads"];
    parameters.n_threads_batch = settings["batch_threads"] ? settings["batch_threads"] : settings["threads"];
    if (settings["callback"]) parameters.cb_eval = inspect;
#ifdef HAS_MOE_CACHE
    parameters.moe_cache_size = size_t(settings["cache_mib"]) << 20;
    parameters.moe_cache_cpu_share = settings["cpu_share"];
#endif
    contexts.push_back(llama_init_from_model(model, parameters));
    require(contexts.back(), "make a context");
    if (settings["pool"]) attach_threads(contexts.back(), std::max(parameters.n_threads, parameters.n_threads_batch));
    if (!settings["warm_up"]) return;
    llama_token tokens[] = {1, 2};
    set_warm_up(contexts.back(), true);
    require(!llama_decode(contexts.back(), llama_batch_get_one(tokens, 2)), "warm up");
    set_warm_up(contexts.back(), false);
}

static void load(const char *path) {
    auto parameters = llama_model_default_params();
    static llama_model_tensor_buft_override on_host[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {}};
    if (settings["cpu_moe"]) parameters.tensor_buft_overrides = on_host;
    parameters.n_gpu_layers = settings["gpu_layers"];
#ifdef HAS_MOE_CACHE
    parameters.load_mode = settings["mmap"] ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
    if (settings["mlock"]) parameters.load_mode = settings["mmap"] ? LLAMA_LOAD_MODE_MMAP_MLOCK : LLAMA_LOAD_MODE_MLOCK;
#else
    parameters.use_mmap = settings["mmap"];
    parameters.use_mlock = settings["mlock"];
#endif
    model = llama_model_load_from_file(path, parameters);
    require(model, "load the model");
    if (settings["context_apart"]) std::thread(add_context).join();
    else add_context();
}

static void unload() {
    for (auto *context : contexts) llama_free(context);
    contexts.clear();
    llama_model_free(model);
}

static void run(llama_context *context, int batch, int steps, int seed, std::vector<float> *logits) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::mt19937 random(seed);
    std::vector<llama_token> tokens(batch);
    llama_memory_clear(llama_get_memory(context), false);
    for (int step = 0; step < steps; step++) {
        for (auto &token : tokens) token = random() % vocabulary;
        require(!llama_decode(context, llama_batch_get_one(tokens.data(), batch)), "decode");
        const float *last = llama_get_logits_ith(context, -1);
        if (logits) logits->insert(logits->end(), last, last + vocabulary);
    }
}

static double run_all(std::istream &words) {
    int batch, steps, seed;
    std::string path;
    words >> batch >> steps >> seed >> std::ws;
    std::getline(words, path);
    std::vector<std::vector<float>> logits(contexts.size());
    auto run_one = [&](size_t number) { run(contexts[number], batch, steps, seed, path.empty() ? nullptr : &logits[number]); };

    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> others;
    for (size_t number = 1; number < contexts.size(); number++) others.emplace_back(run_one, number);
    run_one(0);
    for (auto &thread : others) thread.join();
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;

    std::ofstream file(path, std::ios::binary);
    for (auto &values : logits) file.write((const char *)values.data(), values.size() * sizeof(float));
    return spent.count();
}

static void apply_lora(std::istream &words) {
    std::string path;
    std::getline(words >> std::ws, path);
    llama_adapter_lora *adapter = llama_adapter_lora_init(model, path.c_str());
    require(adapter, "load the adapter");
    float scale = 1;
#ifdef HAS_ADAPTER_LISTS
    for (auto *context : contexts) llama_set_adapters_lora(context, &adapter, 1, &scale);
#else
    for (auto *context : contexts) llama_set_adapter_lora(context, adapter, scale);
#endif
}

static double weights_checksum() {
    std::string bytes(ggml_nbytes(last_weights), 0);
    ggml_backend_tensor_get(last_weights, bytes.data(), 0, bytes.size());
    return std::hash<std::string>()(bytes) % 999999937;
}

static double status_bytes(const std::string &field) {
    std::ifstream status("/proc/self/status");
    for (std::string line; std::getline(status, line);)
        if (!line.rfind(field, 0)) return std::stod(line.substr(field.size())) * 1024;
    return 0;
}

int main(int count, char **arguments) {
    require(count > 1, "run without a model");
    for (int number = 2; number < count; number++) {
        const std::string word = arguments[number];
        settings.at(word.substr(0, word.find('='))) = std::stod(word.substr(word.find('=') + 1));
    }
    llama_log_set([](ggml_log_level level, const char *text, void *) { if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr); }, nullptr);
    llama_backend_init();
    if (settings["rpc_port"]) add_remote_device(settings["rpc_port"]);
    load(arguments[1]);

    for (std::string line, command; std::getline(std::cin, line);) {
        std::istringstream words(line);
        double answer = 0;
        words >> command;
        if (command == "run") answer = run_all(words);
        else if (command == "context") add_context();
        else if (command == "lora") apply_lora(words);
        else if (command == "reload") unload(), load(arguments[1]);
        else if (command == "weights") answer = weights_checksum();
        else if (command == "peak") answer = status_bytes("VmHWM:");
        else if (command == "locked") answer = status_bytes("VmLck:");
        else if (command == "started") answer = started;
        else require(false, "understand the command");
        printf("%.9g\n", answer);
        fflush(stdout);
    }
    unload();
}
