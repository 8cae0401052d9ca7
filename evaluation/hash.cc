#include "evaluation/hash.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <fstream>
#include <memory>

#include "graph/error.h"

namespace bitfold {
namespace {

class Sha256 {
 public:
  Sha256() { EVP_DigestInit(context_.get(), EVP_sha256()); }
  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }
  std::array<unsigned char, 32> digest() {
    std::array<unsigned char, 32> bytes{};
    EVP_DigestFinal(context_.get(), bytes.data(), nullptr);
    return bytes;
  }
  std::string finish() { return fmt::format("{:02x}", fmt::join(digest(), "")); }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string sha256_of_text(std::string_view text) {
  Sha256 hash;
  hash.add(text);
  return hash.finish();
}

std::string sha256_in_base64(std::string_view text) {
  Sha256 hash;
  hash.add(text);
  const auto digest = hash.digest();
  std::array<unsigned char, 45> letters{};
  return {letters.begin(), letters.begin() + EVP_EncodeBlock(letters.data(), digest.data(), digest.size())};
}

std::string sha256_of_files(const std::vector<std::filesystem::path>& files) {
  Sha256 hash;
  std::string piece(size_t{1} << 18, '\0');
  for (const std::filesystem::path& path : files) {
    std::ifstream file(path, std::ios::binary);
    require(file.is_open(), "{}: cannot be opened", path.string());
    while (file.read(piece.data(), std::ssize(piece)).gcount() > 0) {
      hash.add({piece.data(), static_cast<size_t>(file.gcount())});
    }
  }
  return hash.finish();
}

}  // namespace bitfold
