// A *pair* is a token and one of its choices. The pairs whose experts the rank holds are sorted by expert, and so each
// expert's weights are read once. choices: [tokens, choices, 2], as moe/experts.py describes them.
#include "layers/quantization/gguf/panels/matmul.h"

constexpr int MAX_EXPERTS = 1024;  // as in specs/moe.py

// jobs: [more than there can be, the fields of Job]; one with no tokens ends them. tokens: each sorted pair's.
// places: [tokens, choices], where each pair went, or -1.
void sort_pairs(Tensor<int, 3> choices, int first_expert, int n_experts, Tensor<int, 2> jobs, Tensor<int> tokens,
                Tensor<int, 2> places) {
  const auto for_each_pair = [&](auto body) {
    for (int token = 0; token < choices.shape[0]; token++)
      for (int i = 0; i < choices.shape[1]; i++) {
        const int expert = choices[token][i][0] - first_expert;
        places[token][i] = expert >= 0 && expert < n_experts ? body(token, expert) : -1;
      }
  };
  int counts[MAX_EXPERTS] = {}, next[MAX_EXPERTS], n_jobs = 0;
  for_each_pair([&](int, int expert) { return counts[expert]++; });
  for (int expert = 0, first = 0; expert < n_experts; first += counts[expert++])
    if (counts[expert]) store(jobs[n_jobs++], Job{expert, next[expert] = first, counts[expert]});
  store(jobs[n_jobs], Job{});
  for_each_pair([&](int token, int expert) { return tokens[next[expert]] = token, next[expert]++; });
}
KERNEL(sort_pairs)

static int count_jobs(const Job* jobs) {
  int n_jobs = 0;
  while (jobs[n_jobs].n_tokens) n_jobs++;
  return n_jobs;
}

// y has a row for each sorted pair. So has x, unless `tokens` say which of its rows they take.
void expert_products(Tensor<i64, 2> parts, Tensor<int, 2> job_table, Tensor<int> tokens, Tensor<float, 2> x,
                     Tensor<u8, 2> scratch, Tensor<float, 2> y) {
  const Job* jobs = reinterpret_cast<Job*>(job_table.data);
  const int n_jobs = count_jobs(jobs);
  const auto row = [&](Job job, int t) { return x[tokens ? tokens[job.first + t] : job.first + t]; };
  const Input input(parts, jobs, n_jobs, x.shape[1], scratch, row);
  multiply(parts, jobs, n_jobs, input, [&](Job job, int t) { return y[job.first + t]; });
}
KERNEL(expert_products)

// biases: [experts, columns of y].
void add_biases(Tensor<int, 2> job_table, Tensor<float, 2> biases, Tensor<float, 2> y) {
  const Job* jobs = reinterpret_cast<Job*>(job_table.data);
  parallel(count_jobs(jobs), y.shape[1], [&](int i) {
    for (int pair = jobs[i].first; pair < jobs[i].first + jobs[i].n_tokens; pair++)
      for (int c = 0; c < y.shape[1]; c += LANES) store(y[pair] + c, load(y[pair] + c) + load(biases[jobs[i].matrix] + c));
  });
}
KERNEL(add_biases)

// y = the weighted sum of each token's outputs in the order of its choices, added to `earlier` if there is one.
void combine(Tensor<int, 3> choices, Tensor<int, 2> places, Tensor<float, 2> outputs, Tensor<float, 2> earlier,
             Tensor<float, 2> y) {
  parallel(y.shape[0], y.shape[1] * choices.shape[1] / 2, [&](int token) {
    for (int c = 0; c < y.shape[1]; c += LANES) {
      Floats sum = earlier ? load(earlier[token] + c) : 0;
      for (int i = 0; i < choices.shape[1]; i++)
        if (places[token][i] >= 0) sum += load(outputs[places[token][i]] + c) * load<float>(choices[token][i] + 1);
      store(y[token] + c, sum);
    }
  });
}
KERNEL(combine)
