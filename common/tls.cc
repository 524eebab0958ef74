#include "common/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>

#include "absl/strings/str_cat.h"
#include "common/environment.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync {
namespace {

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;
using PrivateKey = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;

// Parses `pem` with OpenSSL's function `read`. Returns null if `pem` holds no object of that kind.
// An encrypted key also gives null, instead of a prompt for its passphrase.
template <typename Owner, typename Reader>
Owner ParsePem(const std::string& pem, Reader read, typename Owner::deleter_type free) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> text(
      BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  Owner parsed(read(text.get(), nullptr, [](char*, int, int, void*) { return 0; }, nullptr), free);
  ERR_clear_error();
  return parsed;
}

absl::StatusOr<Certificate> ReadCertificate(const std::string& what, const std::string& path,
                                            std::string& pem) {
  GRADSYNC_ASSIGN_OR_RETURN(pem, ReadSmallFile(what, path));
  auto certificate = ParsePem<Certificate>(pem, PEM_read_bio_X509, X509_free);
  if (certificate != nullptr) return certificate;
  return absl::InvalidArgumentError(
      absl::StrCat(what, ": ", Quote(path), " holds no certificate in PEM format"));
}

}  // namespace

TlsFiles TlsFiles::FromEnvironment() {
  return {Setting("GRADSYNC_TLS_CA"), Setting("GRADSYNC_TLS_CERT"), Setting("GRADSYNC_TLS_KEY")};
}

absl::StatusOr<TlsPems> ReadTlsFiles(const TlsFiles& files) {
  TlsPems pems;
  if (!files.authority.empty()) {
    GRADSYNC_RETURN_IF_ERROR(
        ReadCertificate("the TLS authority", files.authority, pems.authority).status());
  }
  if (files.certificate.empty() != files.key.empty()) {
    return absl::InvalidArgumentError("a TLS certificate and its key must be given together");
  }
  if (files.certificate.empty()) return pems;
  GRADSYNC_ASSIGN_OR_RETURN(
      const Certificate certificate,
      ReadCertificate("the TLS certificate", files.certificate, pems.certificate));
  GRADSYNC_ASSIGN_OR_RETURN(pems.key, ReadSmallFile("the TLS key", files.key));
  const auto key = ParsePem<PrivateKey>(pems.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (key == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the TLS key: ", Quote(files.key),
                     " holds no private key in PEM format without a passphrase"));
  }
  const bool matches = X509_check_private_key(certificate.get(), key.get()) == 1;
  ERR_clear_error();
  if (matches) return pems;
  return absl::InvalidArgumentError(
      absl::StrCat("the TLS key ", Quote(files.key), " is not that of ", Quote(files.certificate)));
}

}  // namespace gradsync
