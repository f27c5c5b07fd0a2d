-- The start of each script that looks at a row: `value` is its header and head, or false for an absent
-- key. `layout.rs` describes the bytes. Functions here would add a tenth to a completion's cost.

local key, call = KEYS[1], redis.call
local HEADER, NO_LEASE = '>Bc8dddI4', 2 ^ 50

-- Asking for the type costs a command, but keeps errors out of the server's statistics.
local is_hash = ARGV[1] == 'hash?'
  and redis.acl_check_cmd('TYPE', key)
  and call('TYPE', key).ok == 'hash'
local value = not is_hash and redis.pcall('GET', key)
if is_hash or value and value.err and value.err:find('WRONGTYPE') then
  is_hash, value = true, redis.pcall('HGET', key, 'head') or ''
end
if value and value.err then
  if not value.err:find('WRONGTYPE') then
    return value
  end
  value = ''
end

local expiry = call('PEXPIRETIME', key)
local format, version, began, margin, sum, count
if value and #value > 37 and expiry > 0 then
  format, version, began, margin, sum, count = struct.unpack(HEADER, value)
end
if format ~= 3 or sum ~= began + margin + count + 1 or count > 0 and not is_hash then
  version, began, margin, count = '', nil, NO_LEASE, 0
  if value then
    -- It covers the expiry, since that is all that an old renewal changes.
    version = redis.sha1hex(value .. expiry):sub(1, 16):gsub('..', function(digits)
      return string.char(tonumber(digits, 16))
    end)
    local is_old = not is_hash and expiry > 0 and value:find('^[\1\2]')
    value = is_old and value or ''
  end
elseif began < 0 then
  began = expiry + began
end

