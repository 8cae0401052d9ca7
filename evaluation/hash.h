#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace bitfold {

// In hexadecimal.
std::string sha256_of_text(std::string_view text);
// Of the files' contents, one after another.
std::string sha256_of_files(const std::vector<std::filesystem::path>& files);

// As a page's security policy spells it.
std::string sha256_in_base64(std::string_view text);

}  // namespace bitfold
