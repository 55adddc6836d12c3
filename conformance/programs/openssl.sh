# curl verifies a TLS server whose certificate openssl has just made.
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout key -out cert
openssl s_server -quiet -www -accept 127.0.0.1:8443 -key key -cert cert >&2 &
wait_for curl --cacert cert https://localhost:8443/
curl --silent --cacert cert --output /dev/null --write-out '%{http_code}\n' https://localhost:8443/
kill $!
