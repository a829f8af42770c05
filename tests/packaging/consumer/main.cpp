// Clones a module's parameters and buffers with libtorch and no Python.
#include <fastclone/batch.h>
#include <torch/nn/module.h>

#include <iostream>
#include <vector>

struct Model : torch::nn::Module {
  Model() {
    // Large enough to take the path that maps its own pages.
    register_parameter("weight", torch::randn({2048, 1024}));
    register_parameter("bias", torch::randn({2048}));
    register_buffer("steps", torch::arange(5));
  }
};

int main() {
  const Model model;
  std::vector<at::Tensor> sources = model.parameters();
  for (const at::Tensor& buffer : model.buffers()) sources.push_back(buffer);

  const std::vector<at::Tensor> copies = fastclone::clone_tensors(sources);

  int faithful = 0;
  for (size_t i = 0; i < copies.size(); ++i) {
    faithful += copies[i].equal(sources[i]) && !copies[i].is_alias_of(sources[i]) &&
                copies[i].const_data_ptr() != sources[i].const_data_ptr();
  }
  std::cout << faithful << " of " << sources.size() << " cloned\n";
}
