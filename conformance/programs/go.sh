# Go builds a program that runs goroutines.
cat >main.go <<'GO'
package main

func main() {
	results := make(chan int)
	for n := 1; n <= 3; n++ {
		go func(n int) { results <- n * n }(n)
	}
	println(<-results + <-results + <-results)
}
GO
go run main.go 2>&1
