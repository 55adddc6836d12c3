# A JVM sizes its heap by the memory limit, and its threads by the CPU limit.
java -XX:+PrintFlagsFinal -version | awk '$2 == "MaxHeapSize" { print $4 }'
java -Xlog:gc+init -XX:+UseG1GC -version | grep -o '[0-9]* available'
