import gc


def main() -> None:
    gc.disable()  # Collecting is a sixth of the time of the imports, and finds nothing.
    from perdure.cli import app

    gc.freeze()
    gc.enable()
    app.main()


if __name__ == "__main__":
    main()
