from pulsecast.cli.main import main

main()
