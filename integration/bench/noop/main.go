// Command noop does nothing. Its time is the floor under any Go plugin.
package main

func main() {}
