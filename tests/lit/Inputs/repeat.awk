# Repeats the lines between `// repeat N` and `// end`. THIS counts from 1, and PREVIOUS from 0.
$1 == "//" && $2 == "repeat" { times = $3; lines = ""; next }
$1 == "//" && $2 == "end" {
  for (n = 1; n <= times; ++n) {
    text = lines
    gsub(/THIS/, n, text)
    gsub(/PREVIOUS/, n - 1, text)
    printf "%s", text
  }
  times = 0
  next
}
times { lines = lines $0 "\n"; next }
{ print }
