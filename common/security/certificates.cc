#include "common/security/certificates.h"

#include <arpa/inet.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/random.h"
#include "common/base/status_macros.h"

namespace regatta {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// For machines whose clocks are behind.
constexpr absl::Duration kBackdating = absl::Hours(24);
constexpr size_t kMaxNameBytes = 64;

template <typename T>
Owned<T> ReadPem(const std::string& text, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                 void (*free)(T*)) {
  const Owned<BIO> source(BIO_new_mem_buf(text.data(), text.size()), BIO_free_all);
  // OpenSSL would otherwise ask the terminal for a password.
  const auto no_password = [](char*, int, int, void*) { return -1; };
  return {read(source.get(), nullptr, no_password, nullptr), free};
}

Owned<X509> ReadCertificate(const std::string& text) {
  return ReadPem(text, PEM_read_bio_X509, X509_free);
}
Owned<EVP_PKEY> ReadKey(const std::string& text) {
  return ReadPem(text, PEM_read_bio_PrivateKey, EVP_PKEY_free);
}

template <typename Write>
std::string Written(Write write) {
  const Owned<BIO> sink(BIO_new(BIO_s_mem()), BIO_free_all);
  write(sink.get());
  char* data = nullptr;
  const size_t size = BIO_get_mem_data(sink.get(), &data);
  return {data, size};
}

std::vector<std::pair<int, std::string>> ExtensionsOf(const Subject& subject, bool authority) {
  std::vector<std::pair<int, std::string>> all = {
      {NID_basic_constraints, authority ? "critical,CA:TRUE" : "critical,CA:FALSE"},
      {NID_key_usage, authority ? "critical,keyCertSign,cRLSign" : "critical,digitalSignature"},
      {NID_subject_key_identifier, "hash"},
      {NID_authority_key_identifier, "keyid:always"}};
  if (!authority)
    all.emplace_back(NID_ext_key_usage,
                     subject.hosts.empty() ? "clientAuth" : "clientAuth,serverAuth");
  std::string names;
  for (const std::string& host : subject.hosts) {
    in_addr parsed{};
    const bool numeric =
        absl::StrContains(host, ':') || inet_pton(AF_INET, host.c_str(), &parsed) == 1;
    absl::StrAppend(&names, names.empty() ? "" : ",", numeric ? "IP:" : "DNS:", host);
  }
  if (!names.empty()) all.emplace_back(NID_subject_alt_name, names);
  return all;
}

// Without an issuer, it signs itself.
absl::StatusOr<KeyPair> Make(const Subject& subject, X509* issuer, EVP_PKEY* issuer_key) {
  const Owned<EVP_PKEY> key(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const Owned<X509> owned(X509_new(), X509_free);
  X509* made = owned.get();
  const std::string name = subject.name.substr(0, kMaxNameBytes);
  X509_set_version(made, X509_VERSION_3);
  ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), UniqueNumber());
  ASN1_TIME_set(X509_getm_notBefore(made), absl::ToTimeT(absl::Now() - kBackdating));
  ASN1_TIME_set(X509_getm_notAfter(made), absl::ToTimeT(subject.expires));
  X509_NAME_add_entry_by_NID(X509_get_subject_name(made), NID_commonName, MBSTRING_UTF8,
                             reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);
  X509* signer = issuer == nullptr ? made : issuer;
  bool sound = X509_set_issuer_name(made, X509_get_subject_name(signer)) == 1 &&
               X509_set_pubkey(made, key.get()) == 1;
  X509V3_CTX context;
  X509V3_set_ctx(&context, signer, made, nullptr, nullptr, 0);
  for (const auto& [kind, value] :
       ExtensionsOf(subject, issuer == nullptr && subject.hosts.empty())) {
    const Owned<X509_EXTENSION> extension(
        X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str()), X509_EXTENSION_free);
    sound = sound && extension != nullptr && X509_add_ext(made, extension.get(), -1) == 1;
  }
  if (!sound || X509_sign(made, issuer == nullptr ? key.get() : issuer_key, EVP_sha256()) == 0) {
    return absl::InvalidArgumentError("OpenSSL cannot make a certificate for " + name +
                                      ". Check its hosts.");
  }
  return KeyPair{Written([&](BIO* sink) { PEM_write_bio_X509(sink, made); }),
                 Written([&](BIO* sink) {
                   PEM_write_bio_PrivateKey(sink, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
                 })};
}

}  // namespace

absl::StatusOr<KeyPair> MakeSelfSigned(const Subject& subject) {
  return Make(subject, nullptr, nullptr);
}

absl::StatusOr<KeyPair> Issue(const KeyPair& authority, const Subject& subject) {
  RETURN_IF_ERROR(CheckPair(authority));
  return Make(subject, ReadCertificate(authority.certificate).get(), ReadKey(authority.key).get());
}

absl::StatusOr<absl::Time> ExpiryOf(const std::string& certificate) {
  const Owned<X509> parsed = ReadCertificate(certificate);
  std::tm parts{};
  if (parsed == nullptr || ASN1_TIME_to_tm(X509_get0_notAfter(parsed.get()), &parts) != 1) {
    return absl::InvalidArgumentError("it holds no certificate in PEM form.");
  }
  return absl::FromTM(parts, absl::UTCTimeZone());
}

absl::Status CheckPair(const KeyPair& pair) {
  RETURN_IF_ERROR(ExpiryOf(pair.certificate).status());
  const Owned<EVP_PKEY> key = ReadKey(pair.key);
  if (key == nullptr)
    return absl::InvalidArgumentError("it holds no private key in PEM form without a password.");
  if (X509_check_private_key(ReadCertificate(pair.certificate).get(), key.get()) == 1)
    return absl::OkStatus();
  return absl::InvalidArgumentError("the key is not the certificate's.");
}

}  // namespace regatta
