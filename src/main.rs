fn main() -> std::process::ExitCode {
    cuwake::cli::main()
}
