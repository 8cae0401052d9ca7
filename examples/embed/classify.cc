// Classifies one 28x28 grey image, read from standard input as 784 bytes.
#include <algorithm>
#include <iostream>
#include <iterator>

#include "encoder/bfm.h"
#include "runtime_min/session.h"

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: classify MODEL.bfm < PIXELS\n";
    return 2;
  }
  try {
    const bitfold::Session session(bitfold::read_bfm(argv[1]));

    const std::vector<uint8_t> pixels(std::istreambuf_iterator<char>(std::cin), {});
    const auto image = bitfold::Tensor::of({1, 1, 28, 28}, pixels).cast(bitfold::DType::F32);

    const std::vector<bitfold::Tensor> outputs = session.run({image});
    const std::span<float> scores = outputs[0].values<float>();
    std::cout << std::ranges::max_element(scores) - scores.begin() << "\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
