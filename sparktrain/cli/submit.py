"""The file that spark-submit runs, which takes only a path that ends in .py."""

from sparktrain.cli.app import main

if __name__ == "__main__":
    main()
