#include <libexif/exif-data.h>
#include <stb_image.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <climits>
#include <memory>

#include "evaluation/image.h"
#include "graph/limits.h"

namespace bitfold {
namespace {

using ImageFile = std::span<const uint8_t>;

std::string_view text_of_image(ImageFile file) { return {reinterpret_cast<const char*>(file.data()), file.size()}; }

void check_image_size(int64_t width, int64_t height) {
  require(width > 0 && height > 0 && width * height <= limits::kImagePixels,
          "the image is {}x{}; 1 to {} pixels are accepted", width, height, limits::kImagePixels);
}

Image allocate_image(int64_t width, int64_t height, int64_t channels) {
  check_image_size(width, height);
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

// Takes a JPEG file, or a JPEG's EXIF segment.
int exif_orientation(ImageFile file) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(exif_data_new(), exif_data_unref);
  exif_data_unset_option(exif.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(exif.get(), file.data(), static_cast<unsigned>(file.size()));
  const ExifEntry* entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
}

// PNG and WebP files are lists of chunks, one of which may hold EXIF data.
int chunk_orientation(ImageFile file) {
  constexpr std::string_view kExifMark("Exif\0\0", 6);
  const std::string_view text = text_of_image(file);
  const bool is_png = text.starts_with("\x89PNG");
  if (!is_png && !text.starts_with("RIFF")) return 1;
  for (size_t at = is_png ? 8 : 12; at + 8 <= file.size();) {
    const uint8_t* length_bytes = &file[is_png ? at : at + 4];
    const size_t length = exif_get_long(length_bytes, is_png ? EXIF_BYTE_ORDER_MOTOROLA : EXIF_BYTE_ORDER_INTEL);
    if (is_png ? text.substr(at + 4, 4) == "eXIf" : text.substr(at, 4) == "EXIF") {
      std::string segment(text.substr(at + 8, length));
      if (!segment.starts_with(kExifMark)) segment.insert(0, kExifMark);
      return exif_orientation({reinterpret_cast<const uint8_t*>(segment.data()), segment.size()});
    }
    at += 8 + length + (is_png ? 4 : length % 2);  // a checksum, or padding
  }
  return 1;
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
    // The library reports only its first warning, which may hide that one.
    const std::string_view text = text_of_image(file);
    require(text.find("\xFF\xD9", text.rfind("\xFF\xDA")) != std::string_view::npos,
            "the JPEG image is cut off: it lacks its end mark");
  };
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int space = 0;
  const int status =
      tjDecompressHeader3(decoder.get(), file.data(), file.size(), &width, &height, &subsampling, &space);
  // Rare kinds of subsampling fail the call above after it has found the size, and decode all the same.
  if (width == 0) check(status);
  // Even a blank image spends a bit on each block of 8x8 pixels.
  require(int64_t{width} * height / 512 <= std::ssize(file),
          "the JPEG image is damaged or cut off: {} bytes cannot hold {}x{} pixels", file.size(), width, height);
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

// stb ignores the greatest value, and misreads 16-bit and cut-off files.
Image decode_pnm(ImageFile file) {
  const std::string_view text = text_of_image(file);
  size_t at = 2;
  const auto number = [&] {
    while (at < file.size() && (std::isspace(file[at]) != 0 || file[at] == '#')) {
      at = file[at] == '#' ? std::min(text.find_first_of("\r\n", at), file.size()) : at + 1;
    }
    int value = 0;
    at = static_cast<size_t>(std::from_chars(text.data() + at, text.data() + text.size(), value).ptr - text.data());
    require(value > 0 && at < file.size(), "the image's header is damaged or cut off");
    return int64_t{value};
  };
  const int64_t width = number();
  const int64_t height = number();
  const int64_t white = number();
  const ImageFile values = file.subspan(at + 1);
  const bool is_grey = file[1] == '5';
  const bool is_wide = white > UINT8_MAX;
  require(std::ssize(values) / ((is_grey ? 1 : 3) * (is_wide ? 2 : 1)) >= width * height, "the image is cut off");
  Image image = allocate_image(width, height, 3);
  for (size_t i = 0; i < image.pixels.size(); ++i) {
    const size_t from = is_grey ? i / 3 : i;
    const int64_t value = is_wide ? values[2 * from] << 8 | values[2 * from + 1] : values[from];
    image.pixels[i] = static_cast<uint8_t>((std::min(value, white) * UINT8_MAX + white / 2) / white);
  }
  return image;
}

// For decoders that allocate for themselves, and so touch no memory for pixels that a damaged file only declares.
Image copy_decoded(const uint8_t* rgb, int64_t width, int64_t height) {
  return {width, height, 3, std::vector<uint8_t>(rgb, rgb + width * height * 3)};
}

Image decode_webp(ImageFile file) {
  WebPBitstreamFeatures webp{};
  require(WebPGetFeatures(file.data(), file.size(), &webp) == VP8_STATUS_OK, "the WebP image is damaged or cut off");
  require(webp.has_animation == 0, "is an animated WebP; save one frame as a still image");
  const std::unique_ptr<uint8_t, decltype(&WebPFree)> pixels(
      WebPDecodeRGB(file.data(), file.size(), &webp.width, &webp.height), WebPFree);
  require(pixels != nullptr, "the WebP image is damaged or cut off");
  return copy_decoded(pixels.get(), webp.width, webp.height);
}

// PNG, GIF and BMP.
Image decode_with_stb(ImageFile file) {
  // Deflate shrinks data 1032 times at best, and a pixel takes a bit or more. GIF's compression is weaker.
  constexpr int64_t kMostPixelsPerByte = 1032 * 8;
  const std::string_view text = text_of_image(file);
  int width = 0;
  int height = 0;
  const auto size = static_cast<int>(file.size());
  require(stbi_info_from_memory(file.data(), size, &width, &height, nullptr) != 0,
          "the image's header is damaged or cut off, or it has over {} pixels", limits::kImagePixels);
  // A BMP that is stored from the top down has a negative height.
  const int64_t rows = std::abs(int64_t{height});
  if (file[0] == 'B') require_whole_bmp(file, width, rows);
  // stb would leave the rest of a GIF blank.
  require(file[0] != 'G' || text.substr(0, text.find_last_not_of('\0') + 1).ends_with(std::string_view("\0;", 2)),
          "the GIF image is cut off: it lacks its end mark");
  check_image_size(width, rows);
  require(width * rows / kMostPixelsPerByte <= size,
          "the image is damaged or cut off: {} bytes cannot hold {}x{} pixels", size, width, rows);
  const std::unique_ptr<uint8_t, decltype(&stbi_image_free)> pixels(
      stbi_load_from_memory(file.data(), size, &width, &height, nullptr, 3), stbi_image_free);
  require(pixels != nullptr, "the image is damaged or cut off");
  return copy_decoded(pixels.get(), width, height);
}

// Goes by the signature, since stb would take almost any bytes for a TGA file, which has none.
Image decode_other_image(ImageFile file) {
  const std::string_view text = text_of_image(file);
  if (text.starts_with("P5") || text.starts_with("P6")) return decode_pnm(file);
  if (text.starts_with("RIFF")) return decode_webp(file);
  require(text.starts_with("\x89PNG") || text.starts_with("GIF8") || text.starts_with("BM"),
          "is not a JPEG, PNG, WebP, BMP, GIF, or binary PGM or PPM image");
  return decode_with_stb(file);
}

}  // namespace

Image decode_image(std::span<const std::byte> bytes, int64_t channels) {
  require(bytes.size() >= 4 && bytes.size() <= INT_MAX, "has {} bytes, which no image that we read has", bytes.size());
  const ImageFile file(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  Image image = file[0] == 0xFF && file[1] == 0xD8 ? decode_jpeg(file)
                                                   : turn_upright(decode_other_image(file), chunk_orientation(file));
  return channels == 1 ? rgb_to_grey(image) : std::move(image);
}

}  // namespace bitfold
