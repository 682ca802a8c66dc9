// The part of driver.cpp that compare.py uses, for ik_llama.cpp, whose interface differs.
//
//   ik_driver MODEL threads=N repack=0|1 merge=0|1

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

static double run(llama_context *context, std::istream &words) {
    int batch, steps, seed;
    words >> batch >> steps >> seed;
    const int vocabulary = llama_n_vocab(llama_get_model(context));
    std::mt19937 random(seed);
    std::vector<llama_token> tokens(batch);
    const auto start = std::chrono::steady_clock::now();
    llama_kv_cache_clear(context);
    for (int step = 0; step < steps; step++) {
        for (auto &token : tokens) token = random() % vocabulary;
        if (llama_decode(context, llama_batch_get_one(tokens.data(), batch, step * batch, 0))) exit(1);
        llama_synchronize(context);
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int main(int count, char **arguments) {
    std::map<std::string, int> settings;
    for (int number = 2; number < count; number++) {
        const std::string word = arguments[number];
        settings[word.substr(0, word.find('='))] = std::stoi(word.substr(word.find('=') + 1));
    }
    llama_log_set([](ggml_log_level level, const char *text, void *) { if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr); }, nullptr);
    // It prints to the standard output as it loads.
    FILE *answers = fdopen(dup(STDOUT_FILENO), "w");
    if (!freopen("/dev/null", "w", stdout)) return 1;
    llama_backend_init();

    auto loading = llama_model_default_params();
    loading.use_mmap = false, loading.n_gpu_layers = 0;
    loading.repack_tensors = settings["repack"], loading.merge_up_gate_exps = settings["merge"];
    auto running = llama_context_default_params();
    running.n_ctx = 1024;
    running.n_threads = running.n_threads_batch = settings["threads"];
    llama_model *model = llama_model_load_from_file(arguments[1], loading);
    llama_context *context = model ? llama_init_from_model(model, running) : nullptr;
    if (!context) return 1;

    for (std::string line, command; std::getline(std::cin, line);) {
        std::istringstream words(line);
        words >> command;
        fprintf(answers, "%.9g\n", command == "run" ? run(context, words) : 0);
        fflush(answers);
    }
}
