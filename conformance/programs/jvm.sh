# A Java program compiles, and runs threads and a child process.
cat >Main.java <<'JAVA'
public class Main {
    public static void main(String[] args) throws Exception {
        System.out.println(java.util.stream.IntStream.range(0, 1000).parallel().sum());
        System.out.println(new ProcessBuilder("false").start().waitFor());
    }
}
JAVA
java -XX:TieredStopAtLevel=1 Main.java
