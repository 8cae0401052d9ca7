#include "runtime_min/kernels/channel_copy.h"

#include <algorithm>

#include "runtime_min/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime_min/kernels/channel_copy.cc"
#include <hwy/foreach_target.h>

#include "runtime_min/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitfold::HWY_NAMESPACE {

void copy_piece(const ChannelCopy::Piece& piece, const uint8_t* from, int64_t from_stride, uint8_t* to,
                int64_t to_stride, int64_t pixels) {
  const hn::Full128<uint8_t> d;
  const int64_t bytes = piece.bytes;
  const auto selection = hn::LoadU(d, piece.selection.data());
  const uint8_t* const end = to + pixels * to_stride;
  constexpr int64_t kWidest = hn::MaxLanes(DU8());
  if (!piece.shuffled && bytes % kWidest == 0) {
    for (; to != end; from += from_stride, to += to_stride) {
      for (int64_t i = 0; i < bytes; i += kWidest) hn::StoreU(hn::LoadU(DU8(), from + i), DU8(), to + i);
    }
  } else if (!piece.shuffled) {
    for (; to != end; from += from_stride, to += to_stride) {
      for (int64_t i = 0; i < bytes; i += 16) hn::StoreU(hn::LoadU(d, from + i), d, to + i);
    }
  } else if (bytes < 16) {
    for (; to != end; from += from_stride, to += to_stride) {
      for (int64_t i = 0; i < bytes; ++i) {
        if (piece.selection[i] < 16) to[i] = from[piece.selection[i]];
      }
    }
  } else if (piece.merges) {
    for (; to != end; from += from_stride, to += to_stride) {
      hn::StoreU(hn::Or(hn::LoadU(d, to), hn::TableLookupBytesOr0(hn::LoadU(d, from), selection)), d, to);
    }
  } else {
    for (; to != end; from += from_stride, to += to_stride) {
      hn::StoreU(hn::TableLookupBytesOr0(hn::LoadU(d, from), selection), d, to);
    }
  }
}

}  // namespace bitfold::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitfold {
namespace {

constexpr int64_t kPieceBytes = 16;
constexpr uint8_t kNoByte = 0x80;

// The fewest pieces that fill `bytes` bytes of the result, starting at `to`.
std::vector<ChannelCopy::Piece> cover(const std::vector<ChannelCopy::Pick>& picks, int64_t size, int64_t to,
                                      int64_t bytes) {
  std::vector<std::tuple<size_t, int64_t, int64_t>> wanted;  // source, byte there, byte here
  for (int64_t i = 0; i < bytes; ++i) {
    const ChannelCopy::Pick& pick = picks[static_cast<size_t>((to + i) / size)];
    wanted.emplace_back(pick.source, pick.channel * size + (to + i) % size, i);
  }
  std::ranges::sort(wanted);
  std::vector<ChannelCopy::Piece> pieces;
  bool in_order = bytes == kPieceBytes;
  for (const auto& [source, from, i] : wanted) {
    if (pieces.empty() || pieces.back().source != source || from >= pieces.back().from + kPieceBytes) {
      pieces.push_back({source, from, to, bytes, true, !pieces.empty()});
      pieces.back().selection.fill(kNoByte);
    }
    pieces.back().selection[static_cast<size_t>(i)] = static_cast<uint8_t>(from - pieces.back().from);
    in_order = in_order && pieces.size() == 1 && from - pieces.back().from == i;
  }
  if (in_order) pieces.back().shuffled = false;
  return pieces;
}

}  // namespace

ChannelCopy::ChannelCopy(const std::vector<Pick>& picks, const std::vector<int64_t>& source_channels,
                         size_t element_size) {
  const auto size = static_cast<int64_t>(element_size);
  stride_ = std::ssize(picks) * size;
  for (const int64_t channels : source_channels) source_strides_.push_back(channels * size);
  const int64_t bytes = std::min(stride_, kPieceBytes);
  for (int64_t next = 0; next < stride_; next += kPieceBytes) {
    // The last 16 bytes overlap those before them, so that no store passes the end of a pixel.
    for (const Piece& piece : cover(picks, size, std::min(next, stride_ - bytes), bytes)) {
      Piece* last = pieces_.empty() ? nullptr : &pieces_.back();
      if (last != nullptr && !last->shuffled && !piece.shuffled && last->source == piece.source &&
          last->from + last->bytes == piece.from && last->to + last->bytes == piece.to) {
        last->bytes += piece.bytes;
      } else {
        pieces_.push_back(piece);
      }
    }
  }
}

void ChannelCopy::run(const std::vector<const uint8_t*>& sources, uint8_t* result, int64_t pixels) const {
  constexpr int64_t kBytesInCache = 8192;
  const auto kernel = BITFOLD_DISPATCH(copy_piece);
  const int64_t batch = std::max<int64_t>(kBytesInCache / stride_, 16);
  parallel_ranges(pixels, stride_ / 4 + 1, [&](int64_t first, int64_t last) {
    for (int64_t pixel = first; pixel < last; pixel += batch) {
      for (const Piece& piece : pieces_) {
        const int64_t from_stride = source_strides_[piece.source];
        kernel(piece, sources[piece.source] + pixel * from_stride + piece.from, from_stride,
               result + pixel * stride_ + piece.to, stride_, std::min(batch, last - pixel));
      }
    }
  });
}

}  // namespace bitfold
#endif
