import sys

from keras_h5seq.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
