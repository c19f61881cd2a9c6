# AutoTP splits it as it splits Llama.
format_version: 1
preset: llama
