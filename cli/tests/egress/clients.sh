#!/bin/sh
# HTTP_PORT POSTGRESQL_PORT SSH_PORT: has real clients, with no proxy variable, try those ports of the host.
# Each client that gets through prints one word. KEY holds the key for ssh.
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY no_proxy NO_PROXY NODE_USE_ENV_PROXY
host=host.sandkit.internal
cd "$(mktemp -d)" || exit

python3 -c "import socket; socket.create_connection(('$host', $1)); print('socket')"

psql -h $host -p "$2" -U postgres -Atc "select 'psql'"

(umask 077 && echo "$KEY" >key)
GIT_SSH_COMMAND='ssh -i key -o StrictHostKeyChecking=no' git clone -q "ssh://root@$host:$3/source" && cat source/file

cat >Main.java <<JAVA
public class Main {
    public static void main(String[] args) throws Exception {
        new java.net.URL("http://$host:$1/page").openStream().readAllBytes();
        System.out.println("java");
    }
}
JAVA
java -XX:TieredStopAtLevel=1 Main.java

node -e "http.get('http://$host:$1/page', page => page.resume().on('end', () => console.log('node')))"

echo "deb [trusted=yes] http://$host:$1/apt ./" | sudo tee /etc/apt/sources.list >&2
sudo rm -rf /etc/apt/sources.list.d /var/lib/apt/lists/*_*
sudo apt-get -qq -o Acquire::Retries=0 --error-on=any update && sudo apt-get -qq install --reinstall tiny >&2 && echo apt
exit 0
