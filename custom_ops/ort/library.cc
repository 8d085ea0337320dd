#include "ort/library.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace oa::ort {

void StayLoaded() {
#ifdef _WIN32
  HMODULE self;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<LPCWSTR>(&StayLoaded), &self);
#elif defined(__APPLE__)
  Dl_info self;
  if (dladdr(reinterpret_cast<void*>(&StayLoaded), &self))
    dlopen(self.dli_fname, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
#endif
  // On Linux the linker's `-z nodelete` has said so.
}

}  // namespace oa::ort
