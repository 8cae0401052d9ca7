#include "encoder/idst.h"

#include <fmt/format.h>

#include <catch2/catch.hpp>
#include <random>

#include "graph/error.h"

namespace bitfold {
namespace {

using Codes = std::vector<int8_t>;

std::string hex_of(const PackedWeights& weights) {
  return fmt::format("{:02X}", fmt::join(weights.stream.values<uint8_t>(), " "));
}

// Reads a stream a bit at a time, from the format's description alone.
class PlainDecoder {
 public:
  explicit PlainDecoder(const PackedWeights& weights) : weights_(weights), bytes_(weights.stream.values<uint8_t>()) {}

  Codes decode() {
    size_t count = 1;
    for (uint32_t rank = number(1); rank > 0; --rank) count *= number(has_wide_header(weights_) ? 4 : 2);
    Codes codes = weights_.sparse ? decode_sparse(count) : table_values(count);
    REQUIRE(bit_ == bytes_.size() * 8);
    return codes;
  }

  static size_t block_of(const WeightGrid& grid, size_t position) {
    const auto index = static_cast<int64_t>(position);
    const int64_t channel = index % grid.row_size() / grid.taps();
    return static_cast<size_t>(index / grid.row_size() * grid.blocks() + channel / grid.block_channels());
  }

 private:
  uint32_t field(uint32_t bits) {
    uint32_t value = 0;
    for (; bits > 0; --bits, ++bit_) value = value << 1 | (bytes_[bit_ / 8] >> (7 - bit_ % 8) & 1);
    return value;
  }
  uint32_t number(int bytes) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; ++i) value |= field(8) << (8 * i);
    return value;
  }
  std::vector<uint32_t> fields(size_t count, uint32_t bits) {
    std::vector<uint32_t> values(count);
    for (uint32_t& value : values) value = field(bits);
    REQUIRE(field(-bit_ % 8) == 0);
    return values;
  }
  Codes table_values(size_t count) {
    const uint32_t size = number(1);
    const std::vector<uint32_t> table = fields(size == 0 ? 256 : size, 8);
    Codes codes;
    for (const uint32_t index : fields(count, std::lround(std::log2(table.size())))) {
      codes.push_back(static_cast<int8_t>(table[index]));
    }
    return codes;
  }
  Codes decode_sparse(size_t count) {
    Codes codes(count);
    const int half = 1 << (weights_.bits - 1);
    for (size_t i = 0; i < count && !weights_.symmetric(); ++i) {
      const float scale = weights_.scales[block_of(weights_, i)];
      const float min = weights_.offsets[block_of(weights_, i)] - static_cast<float>(half) * scale;
      codes[i] = static_cast<int8_t>((scale <= 1e-6F ? 0 : std::lround(-min / scale)) - half);
    }
    const uint32_t entries = number(4);
    const std::vector<uint32_t> steps = fields(entries, number(1));
    const Codes listed = table_values(entries);
    for (size_t i = 0, position = 0; i < entries; ++i) codes.at(position += steps[i]) = listed[i];
    return codes;
  }

  const PackedWeights& weights_;
  std::span<const uint8_t> bytes_;
  size_t bit_ = 0;
};

// Each block is random, all zero or constant, and `density` of the random ones' weights are not zero.
std::pair<WeightGrid, Codes> random_layer(WeightGrid grid, bool symmetric, double density, std::mt19937& random) {
  const int half = 1 << (grid.bits - 1);
  std::uniform_int_distribution<int> any_code(-half, half - 1);
  std::vector<int> zeros;
  std::vector<std::optional<int>> constants;
  for (int64_t block = 0; block < grid.rows() * grid.blocks(); ++block) {
    const auto kind = random() % 8;
    zeros.push_back(symmetric ? 0 : kind == 0 ? -half : any_code(random));
    constants.push_back(kind == 0 ? zeros.back() : kind == 1 ? any_code(random) : std::optional<int>());
    grid.scales.push_back(kind == 0 ? 0 : 0.125F * static_cast<float>(kind));
    if (!symmetric) grid.offsets.push_back(static_cast<float>(-zeros.back()) * grid.scales.back());
  }
  Codes codes(static_cast<size_t>(element_count(grid.shape)));
  for (size_t i = 0; i < codes.size(); ++i) {
    const size_t block = PlainDecoder::block_of(grid, i);
    const int code = std::bernoulli_distribution(density)(random) ? any_code(random) : zeros[block];
    codes[i] = static_cast<int8_t>(constants[block].value_or(code));
  }
  return {grid, codes};
}

void check_round_trip(const PackedWeights& packed, const Codes& codes) {
  validate(packed);
  REQUIRE(PlainDecoder(packed).decode() == codes);
  std::vector<float> expected;
  for (size_t i = 0; i < codes.size(); ++i) {
    const size_t block = PlainDecoder::block_of(packed, i);
    expected.push_back(static_cast<float>(codes[i]) * packed.scales[block] +
                       (packed.symmetric() ? 0 : packed.offsets[block]));
  }
  REQUIRE(unpack(packed).to_floats() == expected);
  Codes by_row(codes.size());
  for (int64_t row = 0; row < packed.rows(); ++row) {
    unpack_codes(packed, row, std::span(by_row).subspan(row * packed.row_size(), packed.row_size()));
  }
  REQUIRE(by_row == codes);
}

Codes lone_weights() {
  Codes codes(64);
  codes[1] = codes[20] = 1;
  codes[5] = -1;
  return codes;
}

}  // namespace

TEST_CASE("streams equal MNN's byte for byte") {
  const auto three = pack_weights({{2, 5, 1, 1}, 3, 0, {0.25, 1}}, Codes{3, -2, 1, -3, 0, 2, -3, 1, 2, -1});
  CHECK(hex_of(*three) == "02 02 00 05 00 08 FC FD FE FF 00 01 02 03 EA 99 8D CC");
  CHECK(unpack(*three).to_floats() == std::vector<float>{0.75, -0.5, 0.25, -0.75, 0, 2, -3, 1, 2, -1});

  const auto four = pack_weights({{2, 4, 1, 1}, 4, 0, {0.25, 0}, {1, 0.5}}, Codes{-8, -4, -1, 7, -8, -8, -8, -8});
  CHECK(hex_of(*four) == "02 02 00 04 00 10 F8 F9 FA FB FC FD FE FF 00 01 02 03 04 05 06 07 04 7F 00 00");
  CHECK(unpack(*four).to_floats() == std::vector<float>{-1, 0, 0.75, 2.75, 0.5, 0.5, 0.5, 0.5});

  Codes ramps;
  for (int i = 0; i < 32; ++i) ramps.push_back(static_cast<int8_t>(i < 16 ? i % 4 - 2 : 1 - i % 4));
  CHECK(hex_of(*pack_weights({{1, 32, 1, 1}, 2, 16, {1, 1.5}, {2, 0.5}}, ramps)) ==
        "02 02 00 10 00 04 FE FF 00 01 1B 1B 1B 1B E4 E4 E4 E4");

  CHECK(hex_of(*pack_weights({{1, 64, 1, 1}, 2, 0, {1}}, lone_weights())) ==
        "02 01 00 40 00 04 00 00 00 05 09 1F F0 04 FE FF 00 01 DE");

  const auto wide = pack_weights({{2048, 512}, 2, 16, std::vector<float>(65536, 1)}, Codes(2048 * 512, 1));
  CHECK_THAT(hex_of(*wide), Catch::StartsWith("02 00 00 01 00 10 00 00 00 04"));
}

TEST_CASE("every width, form and awkward size survives an independent decoder") {
  std::mt19937 random(1);
  for (int bits = 2; bits <= 8; ++bits) {
    int sparse_streams = 0;
    for (const Shape& shape :
         std::vector<Shape>{{1, 1}, {3, 7}, {5, 37}, {4, 131}, {7, 5, 3, 3}, {2, 64, 3}, {1, 1500}}) {
      for (int variant = 0; variant < 12; ++variant) {
        const WeightGrid layout{.shape = shape, .bits = bits, .block = std::array{0, 4, 32}[variant % 3]};
        const auto layer = random_layer(layout, variant % 2 == 0, variant < 6 ? 1 : 0.01, random);
        CAPTURE(bits, shape, variant);
        const auto dense = pack_weights(layer.first, layer.second, false);
        const auto smallest = pack_weights(layer.first, layer.second);
        check_round_trip(*dense, layer.second);
        check_round_trip(*smallest, layer.second);
        REQUIRE(!dense->sparse);
        REQUIRE(smallest->sparse == (smallest->stream.size() < dense->stream.size()));
        sparse_streams += smallest->sparse ? 1 : 0;
      }
    }
    CHECK(sparse_streams > 5);
  }
}

TEST_CASE("a code that does not fit its width is refused") {
  CHECK_THROWS(pack_weights({{1, 3}, 3, 0, {1}}, Codes{1, 4, 1}));
  CHECK_THROWS(pack_weights({{1, 9}, 7, 0, {1}}, Codes{-65, 1, 1, 1, 1, 1, 1, 1, 1}));
}

TEST_CASE("validate refuses a stream that disagrees with its grid") {
  PackedWeights weights = *pack_weights({{1, 64}, 2, 0, {1}}, lone_weights(), GENERATE(false, true));
  weights.stream = weights.stream.clone();
  SECTION("cut short") { weights.stream = weights.stream.rows(0, weights.stream.size() - 1); }
  SECTION("empty") { weights.stream = {}; }
  SECTION("another shape") { weights.shape = {1, 63}; }
  SECTION("another width") { weights.bits = 3; }
  SECTION("another form") { weights.sparse = !weights.sparse; }
  SECTION("too few scales") { weights.block = 16; }
  SECTION("a scale that is no number") { weights.scales[0] = NAN; }
  SECTION("steps past the end, or another table") { weights.stream.data<uint8_t>()[weights.sparse ? 10 : 6] = 0xFF; }
  CHECK_THROWS_AS(validate(weights), InputError);
}

}  // namespace bitfold
