#include <libexif/exif-data.h>
#include <stb_image.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include <algorithm>
#include <climits>
#include <memory>

#include "evaluation/image.h"
#include "graph/limits.h"

namespace bitfold {
namespace {

using ImageFile = std::span<const uint8_t>;

Image allocate_image(int64_t width, int64_t height, int64_t channels) {
  require(width > 0 && height > 0 && width * height <= limits::kImagePixels,
          "the image is {}x{}; 1 to {} pixels are accepted", width, height, limits::kImagePixels);
  return {width, height, channels, std::vector<uint8_t>(static_cast<size_t>(width * height * channels))};
}

// JPEG files hold ink inverted, as Adobe's programs first wrote it.
Image cmyk_to_rgb(const Image& ink) {
  Image image = allocate_image(ink.width, ink.height, 3);
  for (size_t i = 0; i < image.pixels.size(); ++i) {
    image.pixels[i] = static_cast<uint8_t>((ink.pixels[i / 3 * 4 + i % 3] * ink.pixels[i / 3 * 4 + 3] + 127) / 255);
  }
  return image;
}

Image rgb_to_grey(const Image& colour) {
  Image image = allocate_image(colour.width, colour.height, 1);
  for (size_t i = 0; i < image.pixels.size(); ++i) {
    const uint8_t* rgb = &colour.pixels[3 * i];
    image.pixels[i] = static_cast<uint8_t>((rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 32768) >> 16);
  }
  return image;
}

int exif_orientation(ImageFile file) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(exif_data_new(), exif_data_unref);
  exif_data_unset_option(exif.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(exif.get(), file.data(), static_cast<unsigned>(file.size()));
  const ExifEntry* entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
}

Image turn_upright(Image stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool transposed = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image image = allocate_image(transposed ? stored.height : stored.width, transposed ? stored.width : stored.height, 3);
  for (int64_t y = 0; y < stored.height; ++y) {
    for (int64_t x = 0; x < stored.width; ++x) {
      const int64_t across = from_right ? stored.width - 1 - x : x;
      const int64_t down = from_bottom ? stored.height - 1 - y : y;
      const int64_t to = transposed ? across * image.width + down : down * image.width + across;
      std::copy_n(stored.pixels.data() + 3 * (y * stored.width + x), 3, image.pixels.data() + 3 * to);
    }
  }
  return image;
}

Image decode_jpeg(ImageFile file) {
  const std::unique_ptr<void, decltype(&tjDestroy)> decoder(tjInitDecompress(), tjDestroy);
  // Cameras write harmless oddities that the library warns of; missing data is not one of them.
  const auto check = [&](int status) {
    if (status == 0) return;
    const std::string_view cause = tjGetErrorStr2(decoder.get());
    require(tjGetErrorCode(decoder.get()) == TJERR_WARNING && cause.find("remature end") == std::string_view::npos,
            "the JPEG image is damaged or cut off: {}", cause);
  };
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int space = 0;
  const int status =
      tjDecompressHeader3(decoder.get(), file.data(), file.size(), &width, &height, &subsampling, &space);
  // Rare kinds of subsampling fail the call above after it has found the size, and decode all the same.
  if (width == 0) check(status);
  const bool ink = space == TJCS_CMYK || space == TJCS_YCCK;
  Image image = allocate_image(width, height, ink ? 4 : 3);
  check(tjDecompress2(decoder.get(), file.data(), file.size(), image.pixels.data(), width, 0, height,
                      ink ? TJPF_CMYK : TJPF_RGB, TJFLAG_ACCURATEDCT | TJFLAG_LIMITSCANS));
  return turn_upright(ink ? cmyk_to_rgb(image) : std::move(image), exif_orientation(file));
}

// stb would make up the missing pixels.
void require_whole_bmp(ImageFile file, int64_t width, int64_t rows) {
  require(file.size() > 28, "the image is cut off");
  const int64_t start = file[10] | file[11] << 8;
  const int64_t bits = file[file[14] == 12 ? 24 : 28];  // the oldest header has 16-bit sizes
  const int64_t row_bytes = ceil_div(width * bits, 32) * 4;
  require(row_bytes > 0 && (std::ssize(file) - start) / row_bytes >= rows, "the image is cut off");
}

Image decode_other_image(ImageFile file) {
  int width = 0;
  int height = 0;
  if (WebPGetInfo(file.data(), file.size(), &width, &height) != 0) {
    Image image = allocate_image(width, height, 3);
    require(WebPDecodeRGBInto(file.data(), file.size(), image.pixels.data(), image.pixels.size(), 3 * width) != nullptr,
            "the WebP image is damaged or cut off");
    return image;
  }
  const auto size = static_cast<int>(file.size());
  require(stbi_info_from_memory(file.data(), size, &width, &height, nullptr) != 0,
          "is not a JPEG, PNG, WebP, BMP, GIF or PNM image of at most {} pixels", limits::kImagePixels);
  // A BMP that is stored from the top down has a negative height.
  const int64_t rows = std::abs(int64_t{height});
  if (file[0] == 'B') require_whole_bmp(file, width, rows);
  Image image = allocate_image(width, rows, 3);
  const std::unique_ptr<uint8_t, decltype(&stbi_image_free)> pixels(
      stbi_load_from_memory(file.data(), size, &width, &height, nullptr, 3), stbi_image_free);
  require(pixels != nullptr && width == image.width && height == image.height, "the image is damaged or cut off");
  std::copy_n(pixels.get(), image.pixels.size(), image.pixels.begin());
  return image;
}

}  // namespace

Image decode_image(std::span<const std::byte> bytes, int64_t channels) {
  require(bytes.size() >= 4 && bytes.size() <= INT_MAX, "has {} bytes, which no image that we read has", bytes.size());
  const ImageFile file(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  Image image = file[0] == 0xFF && file[1] == 0xD8 ? decode_jpeg(file) : decode_other_image(file);
  return channels == 1 ? rgb_to_grey(image) : std::move(image);
}

}  // namespace bitfold
