from lora_parity.cli import main

main()
