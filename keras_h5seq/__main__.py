import sys

from keras_h5seq.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
