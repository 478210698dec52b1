name: sledger

dependencies:
  - name: openzeppelin
    npm: "@openzeppelin/contracts"
    version: 5.7.0
    config_override:
      contracts_folder: .

solidity:
  version: 0.8.39
  evm_version: cancun
  via_ir: true
  optimization_runs: 10000
  import_remapping:
    - "@openzeppelin/contracts=openzeppelin/5.7.0"

foundry:
  host: auto
  evm_version: cancun

ethereum:
  local:
    default_provider: foundry
